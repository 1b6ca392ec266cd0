"""The stages of `ship`, in order. Each is a call of what calibrates, scores or exports."""

import copy
import gc
import hashlib
import json
import os
import zlib
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch
from torch import nn

from sparsecal._calibration.calibrate import calibrate_run
from sparsecal._data import CALIBRATION_TEXT, SCORING_TEXT, Source, draw_windows
from sparsecal._errors import InputError, warn
from sparsecal._hf.acceleration.float_layers import weights_in
from sparsecal._hf.checkpoints.placement import Placement, copy_on, gpu_with_room
from sparsecal._hf.dummy_inputs import undo_rescaling
from sparsecal._hf.quantization.quantize_model import quantized_copy, size_of
from sparsecal._hf.quantization.selection import QuantizationSpec
from sparsecal._hf.quantization.upcast import upcasting
from sparsecal._masking.mask_hooks import require_dense
from sparsecal._model.batches import Batch
from sparsecal._model.transformers_facts import context_of, is_causal_language_model
from sparsecal._progress import note, progress
from sparsecal._report import ship_table
from sparsecal._run.files import STATE, PathLike, as_path, write_bytes, write_json
from sparsecal._run.layers import Patterns, as_patterns
from sparsecal._run.record import Recipe, Settings
from sparsecal._run.run import Run
from sparsecal._run.store import load_run
from sparsecal._shipping import benchmark, generation, splits
from sparsecal._shipping.candidates import Candidate, candidates, cannot_win
from sparsecal._shipping.forecast import forecast, needs_of, what_fits
from sparsecal._shipping.scorer import Scorer
from sparsecal._shipping.ship_config import (
    DEFAULT_MAX_KL,
    DEFAULT_SCHEMES,
    DEFAULT_TOKENS,
    REPLIES,
    RUNS,
    UNROUNDED,
    ShipConfig,
)
from sparsecal._shipping.spill import activations_spilled, map_quantized_weights, trimming
from sparsecal._shipping.splits import Splits
from sparsecal._shipping.write_export import exportable, write_export
from sparsecal._sparsify import sparsify
from sparsecal._utils import require

if TYPE_CHECKING:
    from sparsecal._hf.checkpoints.checkpoint import Checkpoint

_CALIBRATED_AT = 0.3  # near the targets that budgets allow; the counts serve any other
_PROMPTS = 4
_PROSE_WINDOW = 256  # tokens: more and shorter windows give a surer standard error
_LONGEST_CHAT = 16_384  # tokens, unless --seq-len says otherwise


def ship(
    model: nn.Module | PathLike,
    batches: Iterable[Batch] | None,
    folder: PathLike,
    max_kl: float = DEFAULT_MAX_KL,
    *,
    weights: str | Sequence[str] | None = None,
    unrounded: Patterns = None,
    max_memory: int | str | None = None,
    tokens: int = DEFAULT_TOKENS,
    own_replies: bool = False,
    tokenizer: Any = None,
    run: PathLike | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
) -> pd.DataFrame:
    """Export the fastest form of a causal language model that stays within a KL of the original.

    It returns the table of candidates, in which `chosen` marks the one that was written. The
    frame's `attrs` name the `run` that was kept, and the `page` with the evidence. It shows its
    progress on stderr.

    Args:
        model: A transformers model, which is left as it is, or its Hub id or folder.
        batches: Token ids like the model's real input. Where `labels` are -100, as outside a
            chat's replies, nothing is masked or scored. None takes the bundled text.
        folder: Where to write. It must be new or empty, unless `overwrite` is set.
        max_kl: The budget: the mean KL to the original, for each decoded token.
        weights: The widths to try. By default "int4+4", "int4+" and "int8", as far as they can
            win, or for a model on a GPU "unrounded".
        unrounded: Globs of the layers that no width rounds.
        max_memory: Leave out a width whose weights take more: bytes, or a size such as "2GB".
        tokens: About how many tokens of the batches to use.
        own_replies: Score the original's own replies to the prompts, in place of the data's. A
            sequence with no labels is then all prompt. It is implied if every label is -100.
        tokenizer: By default, the one stored with the model's checkpoint.
        run: Where to keep the calibration, the scores and the page. By default in
            `sparsecal-runs`, beside the folder, where a later call finds them.
        overwrite: Replace the files of an earlier export.
        dry_run: Only return the widths that fit, with the `seconds` and `memory` in `attrs`.

    Example:
        >>> frame = sparsecal.ship(model, batches, "out", max_kl=0.5, weights="int8")
        >>> frame["weights"].tolist(), int(frame["chosen"].sum())
        (['original', 'int8', 'int8'], 1)
    """
    schemes = [weights] if isinstance(weights, str) else weights or ()
    config = ShipConfig(
        as_path(folder),
        max_kl,
        schemes,
        as_patterns(unrounded),
        max_memory,
        tokens,
        run=None if run is None else as_path(run),
        own_replies=own_replies,
        overwrite=overwrite,
        dry_run=dry_run,
    )
    from sparsecal._hf.checkpoints.checkpoint import Checkpoint  # late, as it imports transformers

    checkpoint = None
    if isinstance(model, str | os.PathLike):
        original = load_original(checkpoint := Checkpoint(os.fspath(model)), config)
    else:
        original = exportable(model)
        if original.name_or_path and (tokenizer is None or batches is None):
            with suppress(InputError):  # it has been moved, or has no tokenizer
                checkpoint = Checkpoint(original.name_or_path)
    tokenizer = tokenizer or (checkpoint and checkpoint.tokenizer)
    if batches is not None:
        return run_pipeline(config, original, tokenizer, batches)
    if checkpoint is None:
        raise InputError("the bundled text needs the tokenizer of a checkpoint: give batches")
    warn("no batches were given, so the budget holds for the bundled text, and may not for yours")
    source = Source((CALIBRATION_TEXT, SCORING_TEXT))
    batches = batches_from(source, checkpoint, tokens)
    return run_pipeline(config, original, tokenizer, batches, source.describe())


def load_original(checkpoint: "Checkpoint", config: ShipConfig) -> Any:
    model = checkpoint.load(Placement(checkpoint.own_dtype, config.device))
    checkpoint.require_all_weights()
    return model


def batches_from(
    source: Source, checkpoint: "Checkpoint", tokens: int, length: int | None = None
) -> list[dict[str, Any]]:
    """More than enough windows. Chats come whole, with labels at their replies."""
    windows = draw_windows(
        replace(source, marks_replies=True, marks_prompts=True),
        checkpoint.tokenizer,
        count=max(tokens // 32, 6),
        length=checkpoint.seq_len(length)
        if length
        else min(checkpoint.seq_len(None), _PROSE_WINDOW),
        vocabulary=checkpoint.vocabulary,
        longest=length or min(context_of(checkpoint.config), _LONGEST_CHAT),
    )
    return checkpoint.batches(windows, 1)


def run_pipeline(
    config: ShipConfig,
    original: Any,
    tokenizer: Any,
    batches: Iterable[Batch],
    named: str = "",
    revision: str | None = None,
) -> pd.DataFrame:
    """`ship`, once the model is loaded. `named` says what the batches are."""
    model = _checked(original)
    require("matplotlib.figure", "plots")  # now, and not once the long work is done
    parts = splits.divide(model, batches, config.tokens, config.own_replies)
    run_stages = partial(_run_stages, config, model, tokenizer, parts, named, revision)
    try:
        return run_stages(may_take_gpu=True)
    except torch.OutOfMemoryError:
        if model.device.type != "cpu":
            raise
    # No estimate can promise that a GPU is large enough. All that it has finished is kept.
    note("the GPU ran out of memory, so the CPU takes over")
    gc.collect()
    return run_stages(may_take_gpu=False)


def _run_stages(
    config: ShipConfig,
    model: Any,
    tokenizer: Any,
    parts: Splits,
    named: str,
    revision: str | None,
    may_take_gpu: bool,
) -> pd.DataFrame:
    sizes, needs = _sizes(config, model), needs_of(model, parts)
    fitting = what_fits(needs, sizes, config.run or config.folder)
    if large := sizes.keys() - fitting.keys():
        note(f"left out for want of free memory: {', '.join(sorted(large))}")
    name = _name_of(model, parts)
    kept = config.run or config.folder.parent / RUNS / name
    earlier = _finished_run(kept, name)
    note("{} sequences calibrate, {} search and {} confirm".format(*map(len, parts)))
    # The passes run on a GPU, if there is one. The weights are rounded and timed where they are.
    room = size_of(model) + needs.memory(max(fitting.values()))
    gpu = gpu_with_room(room) if may_take_gpu else None
    worker = copy_on(model, gpu)
    with upcasting(worker):
        note(str(expected := forecast(worker, parts, needs, fitting, earlier is not None)))
    if config.dry_run:
        frame = pd.DataFrame({"weights": list(fitting), "bytes": list(fitting.values())})
        frame.attrs |= {"seconds": expected.seconds, "memory": expected.memory}
        return frame

    note(f"the run is kept in {kept}")
    kept.mkdir(parents=True, exist_ok=True)
    with upcasting(worker):
        if splits.lacks_reply(parts.search[0]):
            parts = _with_own_replies(worker, parts, tokenizer, kept / REPLIES)
        splits.warn_if_few(model, parts)
        run = earlier or _calibrated(
            worker, parts, named, Recipe(tokens=name, revision=revision), kept
        )
    scorer, rounded, found = Scorer(worker, run, kept, parts, trimming), {}, list[Candidate]()
    for scheme in fitting:
        if not config.schemes and cannot_win(scheme, found):
            note(f"left out {scheme}, which would read too many bytes to win")
            continue
        note(f"trying {scheme} weights")
        rounded[scheme] = _rounded(model, config.quantization(scheme, scorer.plan(0)), kept)
        label = " but ".join([scheme, *config.unrounded])
        scores = partial(scorer.scores, copy_on(rounded[scheme], gpu), label)
        found += candidates(scheme, scores, config.budget)
        del scores  # frees the GPU's copy
    if not any(each.is_within for each in found):
        raise InputError(_what_came_closest(found, config))

    prompts = sorted(
        (splits.prompt_of(model, own) for own in parts.confirmation[:8]), key=torch.numel
    )
    prompts = prompts[:_PROMPTS]
    with ExitStack() as kernels:
        models = [quantized_copy(rounded[each.scheme], None) for each in found]
        for own, each in zip(models, found, strict=True):
            plan = replace(scorer.plan(each.target), fingerprint=None)  # `_name_of` has checked it
            kernels.enter_context(sparsify(own, plan, kernels=True))
        speeds, best = benchmark.time_candidates(model, models, found, prompts, progress)
        answers = [generation.answers_of(models[best], prompts, tokenizer, progress)]
    with upcasting(worker):
        answers.insert(0, generation.answers_of(worker, prompts, tokenizer, progress))
    chosen, plan = rounded[found[best].scheme], scorer.plan(found[best].target)
    del rounded, models, own, scorer, worker
    gc.collect()  # makes room for the export, since a model and its hooks refer to each other

    frame = ship_table.frame_of(found, speeds, sizes | {ship_table.ORIGINAL: size_of(model)}, best)
    method = ship_table.method(
        config.budget, found[best].scores.tokens, _machine(model), benchmark.TIMED_PROMPT
    )
    frame.attrs |= {"run": str(kept), "page": str(kept / f"ship-{config.folder.name}.html")}
    _write_page(frame, model, config, method, prompts, answers, tokenizer)
    note(f"writing {config.folder}")
    evidence, saved = ship_table.markdown(frame, method), partial(quantized_copy, chosen, None)
    write_export(model, saved, plan, config.folder, tokenizer, config.overwrite, evidence=evidence)
    return frame


def _rounded(model: Any, quantization: tuple[Any, ...], folder: Path) -> Any:
    """Return a quantized copy whose weights are in a file, so that memory holds only one scheme."""
    rounded = quantized_copy(model, *quantization)
    map_quantized_weights(rounded, folder)
    # The kernels transpose a plain layer's weight in place. If the copy shared that weight, the
    # original would be timed in a layout that makes it several times slower.
    plain = (weight for module in rounded.modules() for weight in weights_in(module))
    twins = {weight: copy.deepcopy(weight) for weight in set(plain)}
    for module in rounded.modules():
        module._parameters.update(
            {k: twins[w] for k, w in module._parameters.items() if w in twins}
        )
    return rounded


def _write_page(
    frame: pd.DataFrame,
    model: Any,
    config: ShipConfig,
    method: str,
    prompts: Sequence[torch.Tensor],
    answers: list[list[generation.SampleAnswer]],
    tokenizer: Any,
) -> None:
    from sparsecal._report.pages import shipping_page  # late, since it needs the plots extra

    pairs = list(zip(*answers, strict=True))
    frame.attrs["endings"] = endings = ship_table.endings(pairs, generation.ANSWER_TOKENS)
    shown = zip(
        (generation.text_of(each[0].tolist(), tokenizer) for each in prompts), pairs, strict=True
    )
    page = shipping_page(model.name_or_path, frame, method, config.budget, shown, endings)
    write_bytes(Path(frame.attrs["page"]), page.encode())


def _with_own_replies(model: Any, parts: Splits, tokenizer: Any, path: Path) -> Splits:
    """Each prompt with the model's greedy reply, which the file at `path` keeps for later calls."""
    prompts = [own for part in parts for own in part]
    key, replies = splits.digest(prompts), None
    with suppress(OSError, ValueError, LookupError, TypeError):  # they are made again
        replies = json.loads(path.read_bytes())[key]
    if replies is None:
        note(f"the original writes its own replies to {len(prompts)} prompts")
        ids = [own["input_ids"] for own in prompts]
        written = generation.replies_of(model, ids, tokenizer, splits.OWN_REPLY_TOKENS, progress)
        write_json(path, {key: (replies := [reply for reply, _ in written])})
    whole = (
        {name: torch.cat([each, each.new_tensor([reply])], 1) for name, each in own.items()}
        for own, reply in zip(prompts, replies, strict=True)
    )
    return Splits(*(list(islice(whole, len(part))) for part in parts))


def _checked(model: Any) -> Any:
    require_dense(exportable(model), "ship")
    if not is_causal_language_model(model):
        raise InputError(f"ship needs a causal language model, not {type(model).__name__}")
    undo_rescaling(model)
    return model


def _sizes(config: ShipConfig, model: Any) -> dict[str, int]:
    """The widths to try, and the bytes of each."""
    on_cpu = model.device.type == "cpu"
    schemes = config.schemes or (DEFAULT_SCHEMES if on_cpu else (UNROUNDED,))
    if not on_cpu and set(schemes) != {UNROUNDED}:
        raise InputError("rounded weights have kernels only on the CPU: move the model there")
    quantizations = {scheme: config.quantization(scheme) for scheme in schemes}
    sizes = {
        w: size_of(model, own[0] and QuantizationSpec(*own)) for w, own in quantizations.items()
    }
    fitting = {scheme: size for scheme, size in sizes.items() if size <= config.max_bytes}
    large = [
        f"{scheme} takes {ship_table.megabytes(sizes[scheme])}"
        for scheme in sizes
        if scheme not in fitting
    ]
    if not fitting:
        raise InputError(
            f"no width fits in {ship_table.megabytes(config.max_bytes)}: {', '.join(large)}"
        )
    if large:
        note(f"left out as too large: {', '.join(large)}")
    return fitting


def _name_of(model: Any, parts: Splits) -> str:
    """A run's name, which is the same only for the same weights, config and data.

    It reads every weight, since a fingerprint misses a change to a few rows.
    """
    weights = [
        zlib.crc32(each.detach().cpu().flatten().view(torch.uint8).numpy())
        for each in model.state_dict().values()
    ]
    facts = model.name_or_path, model.config.to_json_string(), model.dtype, model.device.type
    key = repr((facts, weights, splits.digest(parts.calibration)))
    return hashlib.sha256(key.encode()).hexdigest()[:12]


def _finished_run(folder: Path, name: str) -> Run | None:
    if not (folder / STATE).exists():
        return None
    if (earlier := load_run(folder)).settings.recipe.tokens != name:
        raise InputError(f"{folder} holds a run of another model or data: choose another")
    return earlier if earlier.settings.finished else None


def _calibrated(model: Any, parts: Splits, named: str, recipe: Recipe, folder: Path) -> Run:
    """It takes up any unfinished run in the folder."""
    settings = Settings(_CALIBRATED_AT, data=named, allocate="sensitivity", recipe=recipe)
    batches = list(map(splits.to_calibrate, parts.calibration))
    options: dict[str, Any] = {
        "overwrite": False,
        "resume": True,
        "distributed": False,
        "is_brief": True,
    }
    with activations_spilled(model, folder):
        return calibrate_run(model, batches, settings, output=folder, progress=trimming, **options)


def _what_came_closest(found: Sequence[Candidate], config: ShipConfig) -> str:
    closest = min(found, key=lambda each: config.budget.fraction_used(each.scores))
    kl = ship_table.with_error(closest.scores.kl, closest.scores.kl_stderr)
    return (
        f"nothing stays within {config.budget}, so {config.folder} is not written. The closest is "
        f"{closest.scheme} with nothing masked, at {kl}: allow more, or try wider weights"
    )


def _machine(model: Any) -> str:
    if model.device.type == "cuda":
        return torch.cuda.get_device_name(model.device)
    return f"{torch.get_num_threads()} threads of {torch.cpu.get_capabilities()['cpu_name']}"
