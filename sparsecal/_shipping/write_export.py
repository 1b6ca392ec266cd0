"""`export_hf`, which writes a model and its thresholds as a folder that transformers loads.

Before the folder appears, it is loaded again and compared with the model that was saved.
"""

import gc
import shutil
from bisect import bisect_right
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from sparsecal._engine.decoder import UnsupportedModelError, check_shapes
from sparsecal._engine.folder import ENGINE_FILE, Stored, read_safetensors_header, write_description
from sparsecal._errors import InputError, warn
from sparsecal._hf.acceleration.to_decoder import DecoderConverter
from sparsecal._hf.checkpoints.auto import is_mistral_common_tokenizer, opens_as_causal
from sparsecal._hf.checkpoints.origin import Origin
from sparsecal._hf.dummy_inputs import example_for, keeping_weights, undo_rescaling
from sparsecal._hf.quantization.quantize_model import quantized_copy, state_size
from sparsecal._hf.serialization.saved_config import options_in, update_config_file
from sparsecal._hf.serialization.sparse_model import child_masks, dense_copy, make_sparse, plan_in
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

# This is the default of transformers' `save_pretrained`.
DEFAULT_SHARD_SIZE = "50GB"
# This is the largest relative error between the outputs of the saved and of the reloaded model. On
# another device or with another attention implementation, floating-point error moves some inputs
# across their thresholds. A weight that failed to load gives an error of about 1.
_TOLERANCE = 0.25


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
        model: A transformers model, which is not changed. Merge any LoRA adapter first.
        result: A result, a run's folder or, to choose layers or clipping, a plan.
        folder: Where to write. It must be new or empty, unless `overwrite` is set.
        weights: A quantization scheme for the CPU: "int8", "int4", "int4+" or "int4+4". None keeps
            the model's weights.
        unrounded: Globs of the layers that stay unquantized. So do the layers that saw no
            calibration data.
        tokenizer: The tokenizer to save. By default, the one stored with the model's checkpoint.
        overwrite: Replace the files of an earlier export.
        max_shard_size: The largest size of one file of weights: a number of bytes, or a size such
            as "2GB".

    Returns:
        The path of the folder.

    Raises:
        InputError: If the model cannot be exported, or if the folder is taken.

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
    make_copy = partial(quantized_copy, dense_copy(original), weights, unrounded, plan)
    write_export(original, make_copy, plan, folder, tokenizer, overwrite, shard_size)
    return folder


def write_export(
    original: Any,
    make_copy: Callable[[], Any],
    plan: Plan,
    folder: Path,
    tokenizer: Any,
    overwrite: bool,
    max_shard_size: int | str = DEFAULT_SHARD_SIZE,
    appendix: str = "",
) -> None:
    """Write an exported folder, and verify it before it appears.

    Args:
        original: The model that the export is made from.
        make_copy: Returns the copy to save, which has no masks and may be quantized. The copy is
            made here so that it can be freed before the folder is loaded again.
        plan: The thresholds and their options.
        folder: Where to write.
        tokenizer: The tokenizer to save, or None for the one in the original's checkpoint.
        overwrite: Replace the files of an earlier export.
        max_shard_size: The largest size of one file of weights.
        appendix: Markdown to add at the end of the model card.
    """
    _check_fp16_range(original, plan)
    saved, origin = make_copy(), Origin.of(original)
    drop_old_quantizer(saved)
    vars(saved.config).pop("auto_map", None)
    make_sparse(saved, plan)
    # Saving a config that has a name copies that checkpoint's tokenizer and licence files. Those
    # are added below instead.
    saved.config.name_or_path = ""
    with staged(folder, overwrite) as staging:
        # For one of Mistral's own tokenizers, the checkpoint's files are copied instead.
        if tokenizer is not None and not is_mistral_common_tokenizer(tokenizer):
            tokenizer.save_pretrained(staging)
        origin.add_tokenizer_and_licence(staging)
        if not any([*staging.glob("tokenizer*"), *staging.glob("*processor_config.json")]):
            warn("no tokenizer was found for the model, so the folder has none: pass tokenizer=")
        # The tensors are saved under their modules' own names, by which the engine finds them.
        saved.save_pretrained(staging, max_shard_size=max_shard_size, save_original_format=False)
        _add_checksums(staging, saved, original)
        # A model that the engine cannot run gets no engine.json, and its card says why.
        with suppress(UnsupportedModelError):
            _describe_for_engine(staging, saved)
        text = card(original, origin, saved, plan, (staging / ENGINE_FILE).exists())
        (staging / "README.md").write_text(text + appendix, "utf-8")
        expected = _record_expected(saved)
        # The reloaded model needs the memory of this copy. Only the garbage collector can free it,
        # since a model and its hooks refer to each other.
        del saved
        gc.collect()
        _verify_folder(staging, expected)


def _check_fp16_range(model: Any, plan: Plan) -> None:
    """Refuse an fp16 model if calibration saw an input that fp16 cannot hold."""
    largest = max(plan.rules, key=lambda rule: rule.max_value or 0)
    if model.dtype == torch.float16 and (largest.max_value or 0) > torch.finfo(torch.float16).max:
        raise InputError(
            f"the inputs of {largest.layer.name} reach {largest.max_value:.3g}, which overflows "
            "fp16: export in bf16 or fp32"
        )


def shard_bytes(size: int | str) -> int:
    """Convert a `max_shard_size` such as "2GB" to bytes, or raise an `InputError`."""
    return parse_size(size, "the limit for a shard")


def _add_checksums(folder: Path, model: Any, original: Any) -> None:
    """Add checksums, and the identity of the original model, to the saved config.

    The checksums and the number of values let a loader notice weights or sizes that have changed.
    The Hub id and the fingerprint let `sparsecal eval` find and check the original.
    """
    files = sorted(folder.glob("*.safetensors"))
    checksums = {path.name: checksum(path) for path in files}
    options = options_in(model.config) | {"values": state_size(model), "checksums": checksums}
    source = {"original": hub_id(original), "fingerprint": fingerprint(find_hook_points(original))}
    update_config_file(folder, quantization_config=options | source)
    # safetensors makes its files readable only by their owner, unlike the folder's other files.
    for path in files:
        shutil.copymode(folder / MANIFEST, path)


def _describe_for_engine(folder: Path, model: Any) -> None:
    """Write engine.json, which lets the engine run the folder without torch or transformers."""
    stored = {
        name for path in folder.glob("*.safetensors") for name in read_safetensors_header(path)[0]
    }
    tensors = [(t.data_ptr(), name) for name, t in model.state_dict().items() if name in stored]
    tensors.sort(key=itemgetter(0))

    def locate(array: Any) -> Stored:
        """Find the saved tensor of which one of the engine's arrays is a view, by its address."""
        start, name = tensors[bisect_right(tensors, array.data_ptr(), key=itemgetter(0)) - 1]
        strides = [stride * array.itemsize for stride in array.stride()]
        return Stored(name, array.data_ptr() - start, array.itemsize, list(array.shape), strides)

    decoder = DecoderConverter(model, child_masks(model), plan_in(model).dense_prefix).decoder
    check_shapes(decoder)
    write_description(folder, decoder, locate)


def exportable(model: nn.Module) -> Any:
    """Return the model without wrappers such as DDP, or raise if it cannot be exported."""
    inner: Any = unwrap(model)
    if not is_transformers_model(inner) or inner.is_remote_code():
        name = type(inner).__name__
        raise InputError(f"only transformers' own models can be exported, not {name}")
    if any(is_a(module, "peft.tuners.tuners_utils.BaseTunerLayer") for module in inner.modules()):
        raise InputError("the model has adapters: export what merge_and_unload() returns")
    if getattr(inner, "hf_quantizer", None) and not scheme_of(find_hook_points(inner)):
        raise InputError("the model is quantized by another library: load it unquantized")
    if any(weight.is_meta for weight in inner.parameters()):
        raise InputError("the model is offloaded: load all its weights to export it")
    return inner


def _dummy_output(model: Any) -> torch.Tensor:
    """Return a sparse model's main output for a dummy input, in fp32 on the CPU."""
    # The kernels are turned off, since they would copy the weights.
    make_sparse(model, plan_in(model), kernels=False)
    example = example_for(model)
    if example is None:
        raise NotImplementedError(f"no dummy {model.main_input_name} can be made")
    with keeping_weights(model), evaluating(model):
        output = main_output(forward(model, example)).float().cpu()
    # Some models rule a token out with the lowest possible logit, which would swamp a comparison.
    return output.masked_fill(output <= torch.finfo(model.dtype).min, 0)


class _Expected(NamedTuple):
    """What the reloaded model must have in common with the model that was saved.

    Attributes:
        is_causal: Whether `AutoModelForCausalLM` should load the folder.
        output: The output for a dummy input, or None if the model cannot run on one.
    """

    model_class: type
    is_causal: bool
    plan: Plan
    output: torch.Tensor | None
    buffer_dtypes: dict[str, torch.dtype]


def _record_expected(model: Any) -> _Expected:
    """Run the saved model once, and refuse it if its output is not finite."""
    try:
        output = _dummy_output(model)
    except InputError:
        raise
    except Exception as error:
        # The model needs an input that only its user can provide.
        warn(f"the folder is not verified with a forward call: {error}")
        output = None
    if output is not None and not output.isfinite().all():
        message = f"this {type(model).__name__} gives NaN or infinity in {model.dtype}"
        if model.dtype == torch.float16:
            message += ", whose range it overflows: use bf16 or fp32"
        raise InputError(message)
    dtypes = {name: buffer.dtype for name, buffer in model.named_buffers()}
    return _Expected(type(model), opens_as_causal(model), plan_in(model), output, dtypes)


def _verify_folder(folder: Path, expected: _Expected) -> None:
    """Load the folder, and raise an `InputError` unless it gives the model that was saved."""
    from transformers import AutoModelForCausalLM

    from sparsecal._hf.serialization.hf_quantizer import open_export

    refusal = f"this {expected.model_class.__name__} cannot be exported"
    try:
        loaded = open_export(folder, kind=AutoModelForCausalLM if expected.is_causal else None)
    except InputError as error:
        raise InputError(f"{refusal}: {str(error).replace(str(folder), 'its folder')}") from error
    if type(loaded) is expected.model_class and plan_in(loaded) != expected.plan:
        raise InputError(f"{refusal}: its thresholds do not load again")
    # A cast such as `.bfloat16()` also casts buffers that are not saved, like RoPE's frequencies.
    # The reloaded model gets the same casts, so that the two outputs can be compared.
    for name, buffer in loaded.named_buffers():
        buffer.data = buffer.to(expected.buffer_dtypes.get(name, buffer.dtype))
    if expected.output is not None:
        difference = _dummy_output(loaded) - expected.output
        # The comparison is negated so that NaN fails too.
        if not difference.norm() <= _TOLERANCE * expected.output.norm():
            raise InputError(f"{refusal}: it gives other outputs once loaded")
