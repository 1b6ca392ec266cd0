"""The stages of `ship`, in order. Each is a call of what calibrates, scores or exports."""

import copy
import gc
import hashlib
import os
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import nn

from sparsecal._data import CALIBRATION_TEXT, SCORING_TEXT, Source, draw_windows
from sparsecal._errors import InputError, warn
from sparsecal._hf.placement import Placement
from sparsecal._hf.rounding import rounded_copy, size_of
from sparsecal._hf.selection import Rounding
from sparsecal._hf.widening import widening
from sparsecal._masking.masks import require_dense
from sparsecal._model.batches import Batch, Progress, silent
from sparsecal._model.transformers import is_causal_language_model
from sparsecal._report import candidates as table
from sparsecal._run.exports import check_destination
from sparsecal._run.files import STATE, PathLike, write_bytes
from sparsecal._run.record import Recipe, Settings
from sparsecal._run.run import Run
from sparsecal._run.store import load_run
from sparsecal._shipping.candidates import (
    Candidate,
    Parts,
    Scorer,
    digest,
    divide,
    prompt_of,
)
from sparsecal._shipping.order import (
    DEFAULT_MAX_KL,
    DEFAULT_TOKENS,
    DEFAULT_WIDTHS,
    RUNS,
    UNROUNDED,
    Order,
    order_of,
)
from sparsecal._shipping.race import ANSWER_TOKENS, side_by_side, speeds_of, text_of
from sparsecal._shipping.write import exportable, write_export
from sparsecal._sparsify import sparsify
from sparsecal._tuning.calibrate import calibrate_run
from sparsecal._widths import Weights

if TYPE_CHECKING:
    import pandas as pd

    from sparsecal._hf.checkpoint import Checkpoint

_CALIBRATED_AT = 0.3  # near the targets that budgets allow; the counts serve any other
_PROMPTS = 6
_AS_FAST = 0.98
_PROSE_WINDOW = 256  # tokens: more and shorter windows give a surer standard error


def ship(
    model: nn.Module | PathLike,
    batches: Iterable[Batch] | None,
    folder: PathLike,
    max_kl: float = DEFAULT_MAX_KL,
    *,
    weights: str | Sequence[str] | None = None,
    max_memory: int | str | None = None,
    tokens: int = DEFAULT_TOKENS,
    tokenizer: Any = None,
    run: PathLike | None = None,
    overwrite: bool = False,
) -> "pd.DataFrame":
    """Export the fastest form of a causal language model that stays within a KL of the original.

    It returns the table of candidates, in which `chosen` marks the one that was written. The
    frame's `attrs` name the `run` that was kept, and the `page` with the evidence.

    Args:
        model: A transformers model, which is left as it is, or its Hub id or folder.
        batches: Token ids like the model's real input. Where `labels` are -100, as outside a
            chat's replies, nothing is masked or scored. None takes the bundled text.
        folder: Where to write. It must be new or empty, unless `overwrite` is set.
        max_kl: The budget: the mean KL to the original, for each decoded token.
        weights: The widths to try. By default "int8", "int4" and "int4+4", or for a model on a
            GPU "unrounded".
        max_memory: Leave out a width whose weights take more: bytes, or a size such as "2GB".
        tokens: About how many tokens of the batches to use.
        tokenizer: By default, the one stored with the model's checkpoint.
        run: Where to keep the calibration, the scores and the page. By default in
            `sparsecal-runs`, beside the folder, where a later call finds them.
        overwrite: Replace the files of an earlier export.

    Example:
        >>> frame = sparsecal.ship(model, batches, "out", max_kl=0.5, weights="int8")
        >>> frame["weights"].tolist(), int(frame["chosen"].sum())
        (['original', 'int8', 'int8'], 1)
    """
    order = order_of(folder, max_kl, weights, max_memory, tokens, run, overwrite)
    from sparsecal._hf.checkpoint import Checkpoint  # late, as it imports transformers

    checkpoint = None
    if isinstance(model, str | os.PathLike):
        original = load_original(checkpoint := Checkpoint(os.fspath(model)), order)
    else:
        original = exportable(model)
        if original.name_or_path and (tokenizer is None or batches is None):
            with suppress(InputError):  # it has been moved, or has no tokenizer
                checkpoint = Checkpoint(original.name_or_path)
    tokenizer = tokenizer or (checkpoint and checkpoint.tokenizer)
    if batches is not None:
        return fulfil(order, original, tokenizer, batches)
    if checkpoint is None:
        raise InputError("the bundled text needs the tokenizer of a checkpoint: give batches")
    warn("no batches were given, so the budget holds for the bundled text, and may not for yours")
    source = Source((CALIBRATION_TEXT, SCORING_TEXT))
    batches = batches_from(source, checkpoint, tokens)
    return fulfil(order, original, tokenizer, batches, source.describe())


def load_original(checkpoint: "Checkpoint", order: Order) -> Any:
    return checkpoint.load(Placement(checkpoint.own_dtype, order.device))


def batches_from(
    source: Source, checkpoint: "Checkpoint", tokens: int, length: int | None = None
) -> list[dict[str, Any]]:
    """More than enough windows, with labels at the replies of any chats."""
    draw = partial(
        draw_windows,
        replace(source, marks_replies=True),
        checkpoint.tokenizer,
        vocabulary=checkpoint.vocabulary,
    )
    longest = checkpoint.seq_len(length)
    windows = draw(count=max(tokens // 32, 6), length=longest)
    if (
        length is None
        and windows.layout.startswith(("plain text", "text"))
        and windows.labels is None
        and windows.real_tokens is None
    ):
        windows = draw(count=tokens // 64 + 6, length=min(longest, _PROSE_WINDOW))
    return checkpoint.batches(windows, 1)


def fulfil(
    order: Order,
    original: Any,
    tokenizer: Any,
    batches: Iterable[Batch],
    data: str = "",
    progress: Progress = silent,
    note: Callable[[str], None] = lambda _: None,
) -> "pd.DataFrame":
    """`ship`, with a display. `data` names the batches."""
    from sparsecal._report.pages import shipping_page  # late, since it needs the plots extra

    model = _checked(original)
    sizes = _sizes(order, model, note)
    parts = divide(model, batches, order.tokens)
    name = _name_of(model, parts)
    kept = order.run or order.folder.parent / RUNS / name
    note("{} sequences calibrate, {} search and {} confirm".format(*map(len, parts)))
    note(f"the run is kept in {kept}")
    settings = Settings(
        _CALIBRATED_AT, data=data, allocate="sensitivity", recipe=Recipe(tokens=name)
    )
    run = _calibrated(model, parts, settings, kept, progress)
    scorer = Scorer(model, run, kept, parts, progress)

    rounded, found = {}, []
    for width in sizes:
        note(f"trying {width} weights")
        # Kernels change how a weight is laid out, so the original shares none that they read.
        rounded[width] = (
            copy.deepcopy(model)
            if width == UNROUNDED
            else rounded_copy(model, _weights(width), None, scorer.plan(0))
        )
        with widening(model):
            found += scorer.candidates(rounded[width], width, order.budget)
    scorer.forget_dense_outputs()
    if not any(each.is_within for each in found):
        raise InputError(_what_came_closest(found, order))

    prompts = [prompt_of(model, each) for each in parts.confirmation[:_PROMPTS]]
    with ExitStack() as kernels:
        models = [rounded_copy(rounded[each.width], None) for each in found]
        for own, each in zip(models, found, strict=True):
            plan = replace(scorer.plan(each.target), fingerprint=None)  # scoring has checked it
            kernels.enter_context(sparsify(own, plan, kernels=True))
        speeds = speeds_of([model, *models], prompts, progress)
        best = _fastest(found, [each.tokens_per_second for each in speeds[1:]])
        answers = side_by_side(model, models[best], prompts, tokenizer, progress)
    del rounded, models, own
    gc.collect()  # makes room for the export, since a model and its hooks refer to each other

    frame = table.frame_of(found, speeds, sizes | {table.ORIGINAL: size_of(model)}, best)
    method = table.method(order.budget, found[best].scores.tokens, _machine(model))
    endings = table.endings(answers, ANSWER_TOKENS)
    texts = [text_of(prompt[0].tolist(), tokenizer) for prompt in prompts]
    page = shipping_page(
        model.name_or_path, frame, method, order.budget, zip(texts, answers, strict=True), endings
    )
    write_bytes(path := kept / f"ship-{order.folder.name}.html", page.encode())
    note(f"writing {order.folder}")
    check_destination(order.folder, order.overwrite)  # again, since that was minutes ago
    plan, weights = scorer.plan(found[best].target), _weights(found[best].width)
    evidence = table.markdown(frame, method)
    write_export(model, plan, order.folder, weights, None, tokenizer, evidence=evidence)
    frame.attrs |= {"run": str(kept), "page": str(path), "endings": endings}
    return frame


def _fastest(found: Sequence[Candidate], speeds: Sequence[float]) -> int:
    """Of those within the budget. Of several that are as fast, the one that loses least."""
    within = [at for at, each in enumerate(found) if each.is_within]
    least = _AS_FAST * max(speeds[at] for at in within)
    return min(
        (at for at in within if speeds[at] >= least), key=lambda at: found[at].scores.kl or 0
    )


def _weights(width: str) -> Weights | None:
    return None if width == UNROUNDED else cast(Weights, width)


def _checked(model: Any) -> Any:
    require_dense(exportable(model), "ship")
    if not is_causal_language_model(model):
        raise InputError(f"ship needs a causal language model, not {type(model).__name__}")
    return model


def _sizes(order: Order, model: Any, note: Callable[[str], None]) -> dict[str, int]:
    """The widths to try, and the bytes of each."""
    on_cpu = model.device.type == "cpu"
    widths = order.widths or (DEFAULT_WIDTHS if on_cpu else (UNROUNDED,))
    if not on_cpu and set(widths) != {UNROUNDED}:
        raise InputError("rounded weights have kernels only on the CPU: move the model there")
    sizes = {width: size_of(model, (w := _weights(width)) and Rounding(w)) for width in widths}
    fitting = {width: size for width, size in sizes.items() if size <= order.max_bytes}
    large = [
        f"{width} takes {table.megabytes(sizes[width])}" for width in sizes if width not in fitting
    ]
    if not fitting:
        raise InputError(f"no width fits in {table.megabytes(order.max_bytes)}: {', '.join(large)}")
    if large:
        note(f"left out as too large: {', '.join(large)}")
    return fitting


def _name_of(model: Any, parts: Parts) -> str:
    """A run's name, which is the same only for the same weights, config and data.

    It reads every weight, since a fingerprint misses a change to a few rows.
    """
    weights = [
        zlib.crc32(each.detach().cpu().flatten().view(torch.uint8).numpy())
        for each in model.state_dict().values()
    ]
    facts = model.name_or_path, model.config.to_json_string(), model.dtype, model.device.type
    key = repr((facts, weights, digest(parts.calibration)))
    return hashlib.sha256(key.encode()).hexdigest()[:12]


def _calibrated(
    model: Any, parts: Parts, settings: Settings, folder: Path, progress: Progress
) -> Run:
    """It takes up a run that is in the folder, finished or not, and refuses one of other data."""
    if (folder / STATE).exists() and (earlier := load_run(folder)).settings.finished:
        if earlier.settings.recipe.tokens != settings.recipe.tokens:
            raise InputError(f"{folder} holds a run of another model or data: choose another")
        return earlier
    batches = [{"input_ids": each["input_ids"], "use_cache": False} for each in parts.calibration]
    options: dict[str, Any] = {"overwrite": False, "resume": folder.is_dir(), "distributed": False}
    with widening(model):
        return calibrate_run(model, batches, settings, output=folder, progress=progress, **options)


def _what_came_closest(found: Sequence[Candidate], order: Order) -> str:
    closest = min(found, key=lambda each: order.budget.share_used(each.scores))
    kl = table.with_error(closest.scores.kl, closest.scores.kl_stderr)
    return (
        f"nothing stays within {order.budget}, so {order.folder} is not written. The closest is "
        f"{closest.width} with nothing masked, at {kl}: allow more, or try wider weights"
    )


def _machine(model: Any) -> str:
    if model.device.type == "cuda":
        return torch.cuda.get_device_name(model.device)
    return f"{torch.get_num_threads()} threads of {torch.cpu.get_capabilities()['cpu_name']}"
