"""Defines `Calibrator`, which calibrates a model while the user's own loop runs it.

A Calibrator is the public face of three objects. `LoopHooks` gets the inputs, a `LoopStream` holds
the observer and writes the files, and an `Attachment` decides how long those two live.
"""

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
from sparsecal._calibration.call_filter import FilterOptions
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
from sparsecal._run.summary import drift_message, warn_of_concerns
from sparsecal._run.writer import RunWriter
from sparsecal._utils import name_some


def inspect_model(model: nn.Module, settings: Settings) -> tuple[list[HookPoint], Settings]:
    """Return the model's hook points, and the settings with the model's description filled in."""
    points = find_hook_points(model)
    if not points:
        raise InputError(f"{type(model).__name__} has no linear layer to calibrate")
    names = [layer.name for point in points for layer in point.layers]
    warn_of_unused_globs(settings.sparsity, names)
    weights = (weight for point in points for weight in point.module.parameters())
    dtype = next((weight.dtype for weight in weights if weight.is_floating_point()), torch.float32)
    pretrained_name = getattr(unwrap(model), "name_or_path", "")
    return points, replace(
        settings,
        model=pretrained_name or type(unwrap(model)).__name__,
        recipe=replace(settings.recipe, pretrained=bool(pretrained_name)),
        fingerprint=fingerprint(points),
        dtype=str(dtype).removeprefix("torch."),
    )


class Calibrator:
    """Counts the inputs of a model's linear layers, from its construction until `close`.

    If `close` is never called, the last values are written when Python exits.

    Args:
        model: Any module with linear layers.
        sparsity: The fraction of inputs to zero, from 0 to below 1. Or {glob: fraction}, where a
            layer takes the fraction of the first glob that matches its name.
        output: A folder to keep up to date as the model runs.
        overwrite: Replace a run in `output`, once a forward call of the model has finished.
        include: Globs over the layers' names. Measure only the layers that match one.
        exclude: Globs over the layers' names. Do not measure the layers that match one.
        recent: Take the thresholds from only about this many last forward calls, so that they
            follow a model that is training. None pools all calls. "auto" pools all calls until the
            model's weights change, and takes the last 200 from then on.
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
        requested = Settings(
            check_target(sparsity),
            include=as_patterns(include),
            exclude=as_patterns(exclude),
            recipe=Recipe(ranks=ranks),
            channels=bool(channels),
        )
        recent = check_recent(recent)
        hook_points, settings = inspect_model(model, requested)
        writer = None if output is None else RunWriter(output, overwrite, self._rank, ranks)
        self._stream = LoopStream(hook_points, settings, recent, writer)
        self._filter_options = FilterOptions(recent=AUTO_RECENT if recent == "auto" else recent)
        self._has_warned_of_drift = False
        if writer is not None:
            close_previous_calibrator(writer, new_model=unwrap(model))
            writer.open()
        close_abandoned(unwrap(model))

        hooks = LoopHooks(model, hook_points, self._stream, self._filter_options)
        references = weakref.ref(unwrap(model)), weakref.ref(hooks)
        self._attachment = Attachment(*references, self._stream, self._filter_options)
        # At exit the stream closes the attachment, so this is only for a dropped Calibrator.
        weakref.finalize(self, self._attachment.abandon).atexit = False
        self._stream.start(at_exit=self._attachment.close)

    def _rank_and_size(self) -> tuple[int, int]:
        """Return this process's rank and the world size. A subclass may know them sooner."""
        return distributed.rank_and_size()

    def _snapshot(self) -> Run:
        self._attachment.sync_with_model()
        return self._stream.run_and_drift()[0]

    def result(self) -> Result:
        """Take a snapshot of what this process has counted so far.

        Returns:
            The result, whose thresholds do not change as the loop goes on.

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
        """Compute this process's metrics, for any logger.

        `sparsecal/achieved_sparsity` is the sparsity that the thresholds give on the last few
        forward calls. The first time that it is far from their target, this method warns.
        `sparsecal/zeros` is the fraction of those calls' inputs that were exactly zero.

        Args:
            per_layer: Add each layer's threshold, max value, achieved sparsity and zeros.

        Returns:
            A float for each metric's name. The dict is empty until something has been counted.

        Example:
            >>> with sparsecal.Calibrator(model) as calibrator:
            ...     _ = model(batches[0])
            ...     round(calibrator.metrics()["sparsecal/achieved_sparsity"], 2)
            ...     "sparsecal/threshold/lm_head" in calibrator.metrics(per_layer=True)
            0.5
            True
        """
        if self._stream.observer.could_use_recent:
            self._attachment.sync_with_model()
        run, drift = self._stream.run_and_drift(with_halves=False)
        if drift.is_far and not self._has_warned_of_drift:
            self._has_warned_of_drift = True
            warn(drift_message(run))
        return metrics_of(run, drift, per_layer)

    def gather(self) -> Result:
        """Pool the counts of all ranks of `torch.distributed`. Every rank must call this.

        Returns:
            The result of all ranks together, on every rank.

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
            self._attachment.sync_with_model()
            self._attachment.end_step()
            self._stream.update(force_state=True)

    def reset(self) -> None:
        """Forget the counts. The history and the step number are kept.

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
        """Count nothing inside this block. Run validation in such a block.

        Example:
            >>> with sparsecal.Calibrator(model.train()) as calibrator:
            ...     model(batches[0], labels=batches[0]).loss.backward()
            ...     with calibrator.paused(), torch.no_grad():
            ...         _ = model.eval()(batches[1])
        """
        self._filter_options.pauses += 1
        try:
            yield
        finally:
            self._filter_options.pauses -= 1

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
        if (hooks := self._attachment.hooks()) is None:  # The Calibrator is closed.
            yield
            return
        previous, hooks.tokens.given_mask = hooks.tokens.given_mask, mask
        try:
            yield
        finally:
            hooks.tokens.given_mask = previous

    def state_dict(self) -> dict[str, bytes]:
        """Return this process's counts, for a training checkpoint.

        Returns:
            A dict that loads with `weights_only=True`, and through `torch.distributed.checkpoint`.

        Example:
            >>> with sparsecal.Calibrator(model) as calibrator:
            ...     _ = model(batches[0])
            ...     torch.save({"sparsecal": calibrator.state_dict()}, "checkpoint.pt")
        """
        data = encode_state(self._snapshot(), self._stream.observer.recent_blocks())
        return as_state(data, self._rank)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Replace the counts with those of a checkpoint.

        Args:
            state_dict: What `state_dict` returned, for a model with the same layers.

        Raises:
            InputError: If the state is damaged, or was saved for other layers.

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
            warn("the state has no channel statistics, so those will cover only the later calls")
        self._stream.restore(stored, blocks)
        self._attachment.forget_steps()

    def close(self) -> None:
        """Remove the hooks, write the last values and unlock the folder. `result` still works.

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

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            self.close()
        else:
            # Warnings about a half-finished run would only bury the error.
            self._attachment.close()


def _check_same_layers(stored: Sequence[Record], current: Sequence[Record]) -> None:
    """Raise an InputError unless both have the same layers, and skip the same ones."""
    old, new = ({(r.layer, r.skipped is None) for r in records} for records in (stored, current))
    if names := sorted({layer.name for layer, _ in old ^ new}):
        raise InputError(f"the state is of another model or selection: {name_some(names)} differ")


@dataclass(eq=False)
class Attachment:
    """A Calibrator's hooks and stream, which may outlive the Calibrator.

    A user may make a Calibrator and keep no reference to it, and its files must still be written.
    So every open attachment is held in `_OPEN`. An attachment holds the model and the hooks only
    weakly, and closes its stream when the model is freed.

    Attributes:
        thread: The id of the thread that made the Calibrator.
        has_hooks: Whether the hooks are still on the model.
        in_with_block: Whether the Calibrator is used as a context manager.
        abandoned: Whether the user has dropped the Calibrator.
    """

    model: "weakref.ref[nn.Module]"
    hooks: "weakref.ref[LoopHooks]"
    stream: LoopStream
    filter_options: FilterOptions
    thread: int = field(default_factory=threading.get_ident)
    has_hooks: bool = True
    in_with_block: bool = False
    abandoned: bool = False

    def __post_init__(self) -> None:
        _OPEN.add(self)
        self._on_free = weakref.finalize(self.hooks(), self._close_without_model)
        self._on_free.atexit = False

    def _live_hooks(self) -> LoopHooks | None:
        """Return the hooks, or None if they have been removed or this is a forked child."""
        return self.hooks() if self.has_hooks and self.stream.observer.in_own_process() else None

    def sync_with_model(self) -> None:
        """Catch up with any change to the model's layers or weights."""
        if hooks := self._live_hooks():
            hooks.update_layers()
            hooks.note_weights()

    def end_step(self) -> None:
        """End any open step, unless an error is under way and so may have cut the step short."""
        if (hooks := self._live_hooks()) and sys.exception() is None:
            hooks.end_open_step()
            self.stream.note_end_of_batch()

    def forget_steps(self) -> None:
        if hooks := self._live_hooks():
            hooks.forget_steps()

    def close(self) -> None:
        """Remove the hooks and close the stream, with no warnings about the result."""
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
        self.stream.close_on_thread(wait=True)

    def abandon(self) -> None:
        """Note that the user has dropped the Calibrator.

        The attachment stays open only if it writes files, and its model has no other Calibrator.
        """
        self.abandoned = True
        others = (other for other in list(_OPEN) if other is not self and other.has_hooks)
        if self.stream.writer is None:
            self._detach()
            _OPEN.discard(self)
        elif any(other.model == self.model for other in others):
            self._detach()
            self.stream.close_on_thread(wait=False)

    def _detach(self) -> None:
        had_hooks, self.has_hooks = self.has_hooks, False
        self._on_free.detach()
        # A compiled graph may still call the hooks' callbacks, which must then count nothing.
        self.filter_options.pauses += 1
        if had_hooks and (hooks := self.hooks()):
            hooks.remove()


_OPEN: set[Attachment] = set()


def close_abandoned(model: nn.Module) -> None:
    """Close the dropped Calibrators that are on this model, or that have lost their hooks."""
    for attachment in list(_OPEN):
        if attachment.abandoned and (attachment.model() is model or not attachment.has_hooks):
            attachment.close()


def close_previous_calibrator(writer: RunWriter, new_model: nn.Module | None = None) -> None:
    """Close an earlier Calibrator that has locked the writer's folder, if it is no longer needed.

    One that the user has dropped is no longer needed. If a new Calibrator wants the folder, neither
    is one that a notebook cell made when it last ran. Any other Calibrator keeps its folder.

    Args:
        writer: The writer of the new run.
        new_model: The model of the new run, if that run is a Calibrator's.
    """
    for old in list(_OPEN):
        stream = old.stream
        if stream.writer is None or realpath(stream.writer.root) != realpath(writer.root):
            continue
        if not stream.observer.in_own_process():
            continue
        is_cell_rerun = not old.in_with_block and old.thread == threading.get_ident()
        is_unneeded = old.abandoned or (new_model is not None and is_cell_rerun)
        if is_unneeded and (writer.overwrite or not old.has_hooks or not stream.has_counts()):
            if not old.abandoned and old.model() is not new_model:
                warn(f"closing the Calibrator of another model, which was writing to {writer.root}")
            old.close()
