"""Calibration inside the user's own loop."""

import sys
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from os.path import realpath
from typing import Any, Self

import torch
from torch import Tensor, nn

from sparsecal._calibration import distributed
from sparsecal._calibration.call_filter import Switches
from sparsecal._calibration.loop_hooks import LoopHooks
from sparsecal._calibration.state import as_state, decode_state, encode_state
from sparsecal._calibration.stream import LoopStream
from sparsecal._errors import InputError, warn
from sparsecal._model.fingerprint import fingerprint
from sparsecal._model.hook_points import HookPoint, find_hook_points
from sparsecal._model.wrappers import unwrap
from sparsecal._run.drift import metrics_of
from sparsecal._run.files import PathLike
from sparsecal._run.layers import (
    Patterns,
    Sparsity,
    as_patterns,
    check_target,
    warn_of_unused_globs,
)
from sparsecal._run.record import AUTO_RECENT, Recent, Recipe, Record, Settings, check_recent
from sparsecal._run.result import Result
from sparsecal._run.run import Run
from sparsecal._run.summary import drift_in_words, warn_of_concerns
from sparsecal._run.writer import RunWriter
from sparsecal._utils import name_some


def inspect_model(model: nn.Module, settings: Settings) -> tuple[list[HookPoint], Settings]:
    """Return the model's sites, and the settings with the model's description filled in."""
    hook_points = find_hook_points(model)
    if not hook_points:
        raise InputError(f"{type(model).__name__} has no linear layer to calibrate")
    warn_of_unused_globs(
        settings.sparsity, [layer.name for hook_point in hook_points for layer in hook_point.layers]
    )
    dtypes = (
        p.dtype
        for hook_point in hook_points
        for p in hook_point.module.parameters()
        if p.is_floating_point()
    )
    pretrained = getattr(unwrap(model), "name_or_path", "")
    described = replace(
        settings,
        model=pretrained or type(unwrap(model)).__name__,
        recipe=replace(settings.recipe, pretrained=bool(pretrained)),
        fingerprint=fingerprint(hook_points),
        dtype=str(next(dtypes, torch.float32)).removeprefix("torch."),
    )
    return hook_points, described


class Calibrator:
    """Watches a model's linear layers from construction until `close`, or until Python exits.

    Args:
        model: Any module with linear layers.
        sparsity: The share of inputs to zero, from 0 to below 1. Or {glob: share}, where a layer
            takes the share of the first glob that matches it.
        output: A folder to keep up to date as the model runs.
        overwrite: Replace a run in `output`, once a call of the model has come to its end.
        include: Globs. Measure only the layers that match one.
        exclude: Globs. Do not measure these layers.
        recent: Keep only about this many last forward calls, so that the thresholds follow a
            model that is training. None pools them all. "auto" pools them all until the model's
            weights change, and keeps the last 200 from then on.
        channels: Also keep each input channel's max, RMS and fraction of non-zero tokens.

    Example:
        >>> with sparsecal.Calibrator(model, sparsity=0.5, output="runs/a") as calibrator:
        ...     for ids in batches:
        ...         model(ids, labels=ids).loss.backward()
        >>> round(calibrator.result().achieved_sparsity, 2)
        0.5
    """

    def __init__(
        self,
        model: nn.Module,
        sparsity: Sparsity = 0.5,
        output: PathLike | None = None,
        *,
        overwrite: bool = False,
        include: Patterns = None,
        exclude: Patterns = None,
        recent: Recent = "auto",
        channels: bool = False,
    ) -> None:
        self._rank, ranks = self._rank_and_size()
        wanted = Settings(
            check_target(sparsity),
            include=as_patterns(include),
            exclude=as_patterns(exclude),
            recipe=Recipe(ranks=ranks),
            channels=bool(channels),
        )
        recent = check_recent(recent)
        hook_points, settings = inspect_model(model, wanted)
        writer = None if output is None else RunWriter(output, overwrite, self._rank, ranks)
        self._stream = LoopStream(hook_points, settings, recent, writer)
        self._switches = Switches(recent=AUTO_RECENT if recent == "auto" else recent)
        self._has_warned_of_drift = False
        if writer is not None:
            close_previous_calibrator(writer, successor_on=unwrap(model))
            writer.open()
        close_abandoned(unwrap(model))

        hooks = LoopHooks(model, hook_points, self._stream, self._switches)
        references = weakref.ref(unwrap(model)), weakref.ref(hooks)
        self._attachment = Attachment(*references, self._stream, self._switches)
        weakref.finalize(self, self._attachment.abandon).atexit = False
        self._stream.start(at_exit=self._attachment.close)

    def _rank_and_size(self) -> tuple[int, int]:
        return distributed.rank_and_size()

    def _snapshot(self) -> Run:
        self._attachment.look_at_model()
        return self._stream.with_drift()[0]

    def result(self) -> Result:
        """A snapshot of what this process has seen so far.

        Example:
            >>> with sparsecal.Calibrator(model) as calibrator:
            ...     _ = model(batches[0])
            ...     calibrator.result().coverage
            1.0
        """
        run = self._snapshot()
        warn_of_concerns(run)
        return Result(run)

    def metrics(self, per_layer: bool = False) -> dict[str, float]:
        """Figures of this process for any logger. It is empty until something has been counted.

        `sparsecal/achieved_sparsity` is what the thresholds give on the last few forward calls.
        The first time that this is far from their target, it warns. `sparsecal/zeros` is the
        fraction of those calls' inputs that were exactly zero.

        Args:
            per_layer: Add each layer's threshold, max value, achieved sparsity and zeros.

        Example:
            >>> with sparsecal.Calibrator(model) as calibrator:
            ...     _ = model(batches[0])
            ...     round(calibrator.metrics()["sparsecal/achieved_sparsity"], 2)
            ...     "sparsecal/threshold/lm_head" in calibrator.metrics(per_layer=True)
            0.5
            True
        """
        if self._stream.observer.could_use_recent:
            self._attachment.look_at_model()
        run, drift = self._stream.with_drift(with_halves=False)
        if drift.is_far and not self._has_warned_of_drift:
            self._has_warned_of_drift = True
            warn(drift_in_words(run))
        return metrics_of(run, drift, per_layer)

    def gather(self) -> Result:
        """The result over all ranks of torch.distributed. A collective: every rank must call it.

        Example:
            >>> with sparsecal.Calibrator(model) as calibrator:
            ...     _ = model(batches[0])
            >>> calibrator.gather().save("runs/all-ranks")
        """
        run = distributed.pool_ranks(self._snapshot())
        warn_of_concerns(run)
        return Result(run)

    def flush(self) -> None:
        """Bring every file, and the history, up to date now.

        Example:
            >>> with sparsecal.Calibrator(model, output="runs/a") as calibrator:
            ...     _ = model(batches[0])
            ...     calibrator.flush()
            ...     sparsecal.load("runs/a").thresholds() == calibrator.result().thresholds()
            True
        """
        if self._stream.observer.in_own_process():
            self._attachment.look_at_model()
            self._attachment.end_step()
            self._stream.update(everything=True)

    def reset(self) -> None:
        """Forget the counts. The history and the step number go on.

        Example:
            >>> with sparsecal.Calibrator(model) as calibrator:
            ...     _ = model(batches[0])  # a warm-up
            ...     calibrator.reset()
            ...     _ = model(batches[1])
            >>> second_alone = sparsecal.calibrate(model, batches[1:2])
            >>> calibrator.result().thresholds() == second_alone.thresholds()
            True
        """
        self.flush()
        self._stream.reset()
        self._attachment.forget_steps()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Count nothing inside this block. Put validation in one.

        Example:
            >>> with sparsecal.Calibrator(model.train()) as calibrator:
            ...     model(batches[0], labels=batches[0]).loss.backward()
            ...     with calibrator.paused(), torch.no_grad():
            ...         _ = model.eval()(batches[1])
        """
        self._switches.pauses += 1
        try:
            yield
        finally:
            self._switches.pauses -= 1

    @contextmanager
    def attention_mask(self, mask: Tensor) -> Iterator[None]:
        """Leave out padding inside this block, for a model that is not called with a mask.

        Args:
            mask: [batch, tokens], 0 at padding.

        Example:
            >>> with sparsecal.Calibrator(model) as calibrator:
            ...     with calibrator.attention_mask(batches[0] != 0):
            ...         _ = model(batches[0])
        """
        if not isinstance(mask, Tensor) or mask.dim() != 2:
            raise InputError("the mask must be a [batch, tokens] tensor, 0 at padding")
        if (hooks := self._attachment.hooks()) is None:  # it is closed
            yield
            return
        previous, hooks.tokens.given_mask = hooks.tokens.given_mask, mask
        try:
            yield
        finally:
            hooks.tokens.given_mask = previous

    def state_dict(self) -> dict[str, bytes]:
        """Return this process's counts, for a training checkpoint.

        It loads with `weights_only=True`, and through `torch.distributed.checkpoint`.

        Example:
            >>> with sparsecal.Calibrator(model) as calibrator:
            ...     _ = model(batches[0])
            ...     torch.save({"sparsecal": calibrator.state_dict()}, "checkpoint.pt")
        """
        return as_state(encode_state(self._snapshot(), self._stream.observer.blocks()), self._rank)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Replace the counts with those of a checkpoint.

        Args:
            state_dict: What `state_dict` gave, for the same layers.

        Example:
            >>> with sparsecal.Calibrator(model) as before:
            ...     _ = model(batches[0])
            >>> with sparsecal.Calibrator(model) as after:
            ...     after.load_state_dict(before.state_dict())
            >>> after.result().thresholds() == before.result().thresholds()
            True
        """
        stored, blocks = decode_state(state_dict)
        _check_same_layers(stored.records, self._snapshot().records)
        if self._stream.settings.channels and not stored.settings.channels:
            warn(
                "the state has no statistics of channels, so those cover only the calls from now on"
            )
        self._stream.restore(stored, blocks)
        self._attachment.forget_steps()

    def close(self) -> None:
        """Remove the hooks, write the last values and free the folder. `result` still works.

        Example:
            >>> calibrator = sparsecal.Calibrator(model, output="runs/a")
            >>> _ = model(batches[0])
            >>> calibrator.close()
        """
        was_open = self._attachment.has_hooks and self._stream.observer.in_own_process()
        if was_open:
            self._attachment.end_step()
        self._attachment.close()
        if was_open:
            warn_of_concerns(self._snapshot())

    def __enter__(self) -> Self:
        self._attachment.in_with_block = True
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:  # warnings about a half-run model would only bury the error
            self._attachment.close()


def _check_same_layers(stored: Sequence[Record], own: Sequence[Record]) -> None:
    first, second = ({(r.layer, r.skipped is None) for r in records} for records in (stored, own))
    if odd := sorted({layer.name for layer, _ in first ^ second}):
        raise InputError(f"the state is of another model or selection: {name_some(odd)} differ")


@dataclass(eq=False)
class Attachment:
    """A Calibrator's hooks and stream. They outlive an object that its user has let go of.

    It holds the model and the hooks weakly, and closes the stream when the model is freed.
    """

    model: "weakref.ref[nn.Module]"
    hooks: "weakref.ref[LoopHooks]"
    stream: LoopStream
    switches: Switches
    thread: int = field(default_factory=threading.get_ident)
    has_hooks: bool = True
    in_with_block: bool = False
    abandoned: bool = False

    def __post_init__(self) -> None:
        _OPEN.add(self)
        self._on_free = weakref.finalize(self.hooks(), self._close_without_model)
        self._on_free.atexit = False

    def _live_hooks(self) -> LoopHooks | None:
        return self.hooks() if self.has_hooks and self.stream.observer.in_own_process() else None

    def look_at_model(self) -> None:
        """Catch up with any change to the model's layers or weights."""
        if hooks := self._live_hooks():
            hooks.follow_model()
            hooks.note_weights()

    def end_step(self) -> None:
        """End the step, since the loop has called the Calibrator, unless an error is under way."""
        if (hooks := self._live_hooks()) and sys.exception() is None:
            hooks.end_open_step()
            self.stream.note_end_of_pass()

    def forget_steps(self) -> None:
        if hooks := self._live_hooks():
            hooks.forget_steps()

    def close(self) -> None:
        try:
            if hooks := self._live_hooks():
                hooks.note_weights()
        finally:
            self._detach()
            _OPEN.discard(self)
            self.stream.close()

    def _close_without_model(self) -> None:
        self.has_hooks = False
        _OPEN.discard(self)
        self.stream.close_on_thread()

    def abandon(self) -> None:
        """Its user has dropped it. It stays open only to write files, until a new one comes."""
        self.abandoned = True
        others = (each for each in list(_OPEN) if each is not self and each.has_hooks)
        if self.stream.writer is None:
            self._detach()
            _OPEN.discard(self)
        elif any(each.model == self.model for each in others):
            self._detach()
            self.stream.close_soon()

    def _detach(self) -> None:
        had_hooks, self.has_hooks = self.has_hooks, False
        self._on_free.detach()
        self.switches.pauses += 1  # a compiled graph may still call in
        if had_hooks and (hooks := self.hooks()):
            hooks.remove()


_OPEN: set[Attachment] = set()


def close_abandoned(model: nn.Module) -> None:
    """Close the Calibrators on this model that their user has let go of."""
    for each in list(_OPEN):
        if each.abandoned and (each.model() is model or not each.has_hooks):
            each.close()


def close_previous_calibrator(writer: RunWriter, successor_on: nn.Module | None = None) -> None:
    """Close an earlier Calibrator that holds this folder, if its user has no more need of it.

    That is one which the user has let go of. For a new Calibrator on the model `successor_on`, it
    is also one which a notebook cell made when it last ran. Any other keeps its folder.
    """
    for each in list(_OPEN):
        held = each.stream.writer
        if held is None or realpath(held.root) != realpath(writer.root):
            continue
        if not each.stream.observer.in_own_process():
            continue
        is_rerun = not each.in_with_block and each.thread == threading.get_ident()
        gives_way = each.abandoned or (successor_on is not None and is_rerun)
        if gives_way and (writer.overwrite or not each.has_hooks or not each.stream.has_counts()):
            if not each.abandoned and each.model() is not successor_on:
                warn(f"closing the Calibrator of another model, which was writing to {held.root}")
            each.close()
