"""Writes a model with its plan as a folder that transformers loads, and tries that folder."""

import gc
import shutil
from bisect import bisect_right
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from sparsecal._engine.decoder import NotCoveredError, check_shapes
from sparsecal._engine.folder import DESCRIPTION, Stored, header_of, write_description
from sparsecal._errors import InputError, warn
from sparsecal._hf.acceleration.to_decoder import DecoderConverter
from sparsecal._hf.checkpoints.auto import is_of_mistral, opens_as_causal
from sparsecal._hf.checkpoints.origin import Origin
from sparsecal._hf.dummy_inputs import example_for, keeping_weights, undo_rescaling
from sparsecal._hf.quantization.quantize_model import quantized_copy, state_size
from sparsecal._hf.serialization.saved_config import options_in, update_config_file
from sparsecal._hf.serialization.sparse_model import dense_copy, make_sparse, own_masks, plan_in
from sparsecal._masking.resolve import PlanSource, resolve_plan
from sparsecal._model.batches import evaluating, forward
from sparsecal._model.fingerprint import fingerprint
from sparsecal._model.hook_points import find_hook_points, scheme_of
from sparsecal._model.outputs import main_output
from sparsecal._model.transformers_facts import is_transformers_model
from sparsecal._model.wrappers import unwrap
from sparsecal._run.export_manifest import MANIFEST, check_destination, checksum
from sparsecal._run.files import PathLike, as_path
from sparsecal._run.layers import Patterns
from sparsecal._run.plan import Plan
from sparsecal._schemes import Weights, check_weights
from sparsecal._shipping.card import card, hub_id
from sparsecal._shipping.staging import staged
from sparsecal._utils import is_a, parse_size
from sparsecal.hf import drop_old_quantizer

DEFAULT_SHARD_SIZE = "50GB"


def export_hf(
    model: nn.Module,
    result: PlanSource,
    folder: PathLike,
    weights: Weights | None = None,
    *,
    unrounded: Patterns = None,
    tokenizer: Any = None,
    overwrite: bool = False,
    max_shard_size: int | str = DEFAULT_SHARD_SIZE,
) -> Path:
    """Write a folder that `load_model` and transformers' `from_pretrained` open as a sparse model.

    Args:
        model: A transformers model, which is left as it is. Merge any LoRA adapter first.
        result: A result, a run's folder or, to choose layers or clipping, a plan.
        folder: Where to write. It must be new or empty, unless `overwrite` is set.
        weights: "int8", "int4", "int4+" or "int4+4" rounds the weights, for the CPU.
        unrounded: Globs of the layers that are not rounded. Nor are those that no data reached.
        tokenizer: The tokenizer to save. By default, the one stored with the model's checkpoint.
        overwrite: Replace the files of an earlier export.
        max_shard_size: The most for one file of weights: bytes, or a size such as "2GB".

    Example:
        >>> folder = sparsecal.export_hf(model, result, "out", weights="int4")
        >>> sparsecal.load_model(folder).lm_head
        PackedLinear(32 -> 97, int8)
    """
    check_weights(weights, unrounded)
    shard_size = shard_bytes(max_shard_size)
    check_destination(folder := as_path(folder), overwrite)
    original = exportable(model)
    undo_rescaling(original)
    plan = resolve_plan(result, find_hook_points(original))
    rounded = partial(quantized_copy, dense_copy(original), weights, unrounded, plan)
    write_export(original, rounded, plan, folder, tokenizer, overwrite, shard_size)
    return folder


def write_export(
    original: Any,
    rounded: Callable[[], Any],
    plan: Plan,
    folder: Path,
    tokenizer: Any,
    overwrite: bool,
    max_shard_size: int | str = DEFAULT_SHARD_SIZE,
    evidence: str = "",
) -> None:
    """`rounded` makes the copy to save. `evidence` is a further part of the card."""
    _check_range(original, plan)
    saved, origin = rounded(), Origin.of(original)
    drop_old_quantizer(saved)
    vars(saved.config).pop("auto_map", None)
    make_sparse(saved, plan)
    saved.config.name_or_path = ""  # its companions are added below
    with staged(folder, overwrite) as staging:
        if tokenizer is not None and not is_of_mistral(tokenizer):  # or the checkpoint's is taken
            tokenizer.save_pretrained(staging)
        origin.add_tokenizer_and_licence(staging)
        if not any([*staging.glob("tokenizer*"), *staging.glob("*processor_config.json")]):
            warn("no tokenizer was found for the model, so the folder has none: pass tokenizer=")
        # Under the modules' own names, by which the engine finds its arrays.
        saved.save_pretrained(staging, max_shard_size=max_shard_size, save_original_format=False)
        _seal(staging, saved, original)
        with suppress(NotCoveredError):  # the card says why
            _describe_for_engine(staging, saved)
        text = card(original, origin, saved, plan, (staging / DESCRIPTION).exists())
        (staging / "README.md").write_text(text + evidence, "utf-8")
        expected = _expected_of(saved)
        del saved
        gc.collect()  # makes room for the next copy: a model and its hooks refer to each other
        _try_folder(staging, expected)


def _check_range(model: Any, plan: Plan) -> None:
    largest = max(plan.rules, key=lambda rule: rule.max_value or 0)
    if model.dtype == torch.float16 and (largest.max_value or 0) > torch.finfo(torch.float16).max:
        raise InputError(
            f"the inputs of {largest.layer.name} reach {largest.max_value:.3g}, which overflows "
            "fp16: export in bf16 or fp32"
        )


def shard_bytes(size: int | str) -> int:
    return parse_size(size, "the limit for a shard")


def _seal(folder: Path, model: Any, original: Any) -> None:
    """Add what lets a loader notice weights or sizes that have changed, and `eval` the original."""
    files = sorted(folder.glob("*.safetensors"))
    seal = {"values": state_size(model), "checksums": {path.name: checksum(path) for path in files}}
    source = {"original": hub_id(original), "fingerprint": fingerprint(find_hook_points(original))}
    options = options_in(model.config) | seal | source
    update_config_file(folder, quantization_config=options)
    for path in files:  # written for their owner's eyes only
        shutil.copymode(folder / MANIFEST, path)


def _describe_for_engine(folder: Path, model: Any) -> None:
    in_files = {name for path in folder.glob("*.safetensors") for name in header_of(path)[0]}
    state = [(t.data_ptr(), name, t) for name, t in model.state_dict().items() if name in in_files]
    state.sort(key=lambda each: each[0])

    def locate(array: Any) -> Stored:
        start, name, _ = state[bisect_right(state, array.data_ptr(), key=lambda each: each[0]) - 1]
        strides = [stride * array.itemsize for stride in array.stride()]
        return Stored(name, array.data_ptr() - start, array.itemsize, list(array.shape), strides)

    decoder = DecoderConverter(model, own_masks(model), plan_in(model).dense_prefix).decoder
    check_shapes(decoder)
    write_description(folder, decoder, locate)


def exportable(model: nn.Module) -> Any:
    inner: Any = unwrap(model)
    if not is_transformers_model(inner) or inner.is_remote_code():
        raise InputError(
            f"only transformers' own models can be exported, not {type(inner).__name__}"
        )
    if any(is_a(each, "peft.tuners.tuners_utils.BaseTunerLayer") for each in inner.modules()):
        raise InputError("the model has adapters: export what merge_and_unload() returns")
    if getattr(inner, "hf_quantizer", None) and not scheme_of(find_hook_points(inner)):
        raise InputError("the model is quantised by another library: export it with plain weights")
    if any(weight.is_meta for weight in inner.parameters()):
        raise InputError("the model is offloaded: load all its weights to export it")
    return inner


# On another device or attention, rounding moves some inputs across their thresholds. A weight that
# has not been loaded is off by about 1.
_TOLERANCE = 0.25


def _output(model: Any) -> torch.Tensor:
    make_sparse(model, plan_in(model), kernels=False)  # they would copy the weights
    example = example_for(model)
    if example is None:
        raise NotImplementedError(f"no {model.main_input_name} can be made up")
    with keeping_weights(model), evaluating(model):
        output = main_output(forward(model, example)).float().cpu()
    return output.masked_fill(
        output <= torch.finfo(model.dtype).min, 0
    )  # a token that it rules out


class _Expected(NamedTuple):
    """What the model that was saved is, and does."""

    kind: type
    is_causal: bool
    plan: Plan
    output: torch.Tensor | None
    buffer_dtypes: dict[str, torch.dtype]


def _expected_of(model: Any) -> _Expected:
    try:
        output = _output(model)
    except InputError:
        raise
    except Exception as error:  # it needs an input that only its user has
        warn(f"the folder is not tried in a forward pass: {error}")
        output = None
    if output is not None and not output.isfinite().all():
        cure = ", whose range it overflows: use bf16 or fp32" * (model.dtype == torch.float16)
        raise InputError(
            f"this {type(model).__name__} gives NaN or infinity in {model.dtype}{cure}"
        )
    dtypes = {name: buffer.dtype for name, buffer in model.named_buffers()}
    return _Expected(type(model), opens_as_causal(model), plan_in(model), output, dtypes)


def _try_folder(folder: Path, expected: _Expected) -> None:
    from transformers import AutoModelForCausalLM

    from sparsecal._hf.serialization.hf_quantizer import open_export

    refusal, output = f"this {expected.kind.__name__} cannot be exported", expected.output
    try:
        loaded = open_export(folder, kind=AutoModelForCausalLM if expected.is_causal else None)
    except InputError as error:
        raise InputError(f"{refusal}: {str(error).replace(str(folder), 'its folder')}") from error
    if type(loaded) is expected.kind and plan_in(loaded) != expected.plan:
        raise InputError(f"{refusal}: its thresholds do not load again")
    # A cast such as `.bfloat16()` also rounds buffers that are not saved, like RoPE's frequencies.
    for name, buffer in loaded.named_buffers():
        buffer.data = buffer.to(expected.buffer_dtypes.get(name, buffer.dtype))
    if output is not None and not (_output(loaded) - output).norm() <= _TOLERANCE * output.norm():
        raise InputError(f"{refusal}: it gives other outputs once loaded")
