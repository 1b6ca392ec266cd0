"""Calibration inside the user's own loop."""

import sys
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from os.path import realpath
from typing import Self

import torch
from torch import Tensor, nn

from sparsecal._calibration import distributed
from sparsecal._calibration.recorder import Recorder
from sparsecal._calibration.stream import LoopCalls, LoopStream
from sparsecal._errors import InputError, name_some, warn
from sparsecal._model.fingerprint import fingerprint
from sparsecal._model.hooks import Hooks, forget_compiled_graphs
from sparsecal._model.sites import Site, find_sites, unwrap
from sparsecal._model.tokens import Tokens
from sparsecal._run import state_file
from sparsecal._run.files import PathLike
from sparsecal._run.layers import (
    Patterns,
    Sparsity,
    as_patterns,
    check_target,
    skip_reasons,
    warn_of_unused_globs,
)
from sparsecal._run.record import Recipe, Record, Settings, check_recent
from sparsecal._run.result import Result
from sparsecal._run.run import Run
from sparsecal._run.summary import drift_in_words, metrics_of, warn_of_concerns
from sparsecal._run.writer import Writer

_BLOCK = "recent."  # how the keys of a window's blocks begin, in a state dict


def survey(model: nn.Module, settings: Settings) -> tuple[list[Site], dict[str, str], Settings]:
    """The model's sites, the layers to skip and why, and the settings with the model filled in."""
    sites = find_sites(model)
    if not sites:
        raise InputError(f"{type(model).__name__} has no linear layer to calibrate")
    names = [layer.name for site in sites for layer in site.layers]
    skipped = skip_reasons(names, settings.include, settings.exclude)
    warn_of_unused_globs(settings.sparsity, names)
    dtypes = (p.dtype for site in sites for p in site.module.parameters() if p.is_floating_point())
    pretrained = getattr(unwrap(model), "name_or_path", "")
    described = replace(
        settings,
        model=pretrained or type(unwrap(model)).__name__,
        recipe=replace(settings.recipe, pretrained=bool(pretrained)),
        fingerprint=fingerprint(sites),
        dtype=str(next(dtypes, torch.float32)).removeprefix("torch."),
    )
    return sites, skipped, described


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
        recent: Keep only about this many last passes, so that the thresholds follow a model that
            is training. None pools them all.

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
        recent: int | None = None,
    ) -> None:
        rank, ranks = distributed.rank_and_size()
        wanted = Settings(
            check_target(sparsity),
            include=as_patterns(include),
            exclude=as_patterns(exclude),
            recipe=Recipe(ranks=ranks),
            recent=check_recent(recent),
        )
        sites, skipped, settings = survey(model, wanted)
        self._recorder, self._tokens = Recorder(sites, skipped), Tokens(model)
        self._recorder.keep_windows(settings.recent)
        self._has_warned_of_drift = False
        writer = None if output is None else Writer(output, overwrite, rank, ranks)
        if writer is not None:
            make_way(writer, successor_on=unwrap(model))
            writer.open()
        close_abandoned(unwrap(model))

        passes = LoopCalls(unwrap(model, peft=False), self._recorder, self._tokens)
        self._stream = LoopStream(self._recorder, settings, writer, passes)
        hooks = Hooks(self._tokens, self._recorder.counters, passes.on_step)
        forget_compiled_graphs()
        self._attachment = Attachment(weakref.ref(unwrap(model)), hooks, self._stream)
        weakref.finalize(self, self._attachment.abandon).atexit = False
        self._stream.start()

    def result(self) -> Result:
        """A snapshot of what this process has seen so far.

        Example:
            >>> with sparsecal.Calibrator(model) as calibrator:
            ...     _ = model(batches[0])
            ...     calibrator.result().coverage
            1.0
        """
        run = self._stream.snapshot()
        warn_of_concerns(run)
        return Result(run)

    def metrics(self, per_layer: bool = False) -> dict[str, float]:
        """Figures of this process for any logger. It is empty until something has been counted.

        `sparsecal/achieved_sparsity` is what the thresholds give on the last few passes. The first
        time that this is far from their target, it warns.

        Args:
            per_layer: Add each layer's threshold, max value and achieved sparsity.

        Example:
            >>> with sparsecal.Calibrator(model) as calibrator:
            ...     _ = model(batches[0])
            ...     round(calibrator.metrics()["sparsecal/achieved_sparsity"], 2)
            ...     "sparsecal/threshold/lm_head" in calibrator.metrics(per_layer=True)
            0.5
            True
        """
        run, drift = self._stream.with_drift()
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
        run = distributed.pool_ranks(self._stream.snapshot())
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
        if self._recorder.in_own_process():
            self._stream.note_weights()
            if sys.exception() is None:
                self._stream.note_end_of_pass()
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
        self._recorder.restore((), self._recorder.steps)
        self._stream.passes.forget_kinds()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Count nothing inside this block. Put validation in one.

        Example:
            >>> with sparsecal.Calibrator(model.train()) as calibrator:
            ...     model(batches[0], labels=batches[0]).loss.backward()
            ...     with calibrator.paused(), torch.no_grad():
            ...         _ = model.eval()(batches[1])
        """
        self._recorder.pauses += 1
        try:
            yield
        finally:
            self._recorder.pauses -= 1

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
        previous, self._tokens.given_mask = self._tokens.given_mask, mask
        try:
            yield
        finally:
            self._tokens.given_mask = previous

    def state_dict(self) -> dict[str, Tensor]:
        """This process's counts, for a training checkpoint. Loads with `weights_only=True`.

        Example:
            >>> with sparsecal.Calibrator(model) as calibrator:
            ...     _ = model(batches[0])
            ...     torch.save({"sparsecal": calibrator.state_dict()}, "checkpoint.pt")
        """
        run = self._stream.snapshot()
        state = {"calibration": _encoded(run)}
        for number, block in self._recorder.committed().recent.items():
            pairs = zip(run.records, block.histograms(), strict=True)
            records = tuple(Record(record.layer, seen) for record, seen in pairs)
            state[f"{_BLOCK}{number}"] = _encoded(Run(records, run.settings))
        return state

    def load_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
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
        stored = decode_state(state_dict)
        records, settings = stored.records, stored.settings
        _check_same_layers(records, self._recorder.committed().records)
        blocks = {
            int(key.removeprefix(_BLOCK)): decode_state(state_dict, key).records
            for key in state_dict
            if key.startswith(_BLOCK) and settings.recent == self._stream.settings.recent
        }
        self._recorder.restore(records, settings.steps, dict(sorted(blocks.items())))
        self._stream.passes.forget_kinds(were_mixed=bool(settings.recipe.mixed_passes))
        # It is the same run, though training has moved the weights since it began.
        self._stream.settings = replace(self._stream.settings, fingerprint=settings.fingerprint)

    def close(self) -> None:
        """Remove the hooks, write the last values and free the folder. `result` still works.

        Example:
            >>> calibrator = sparsecal.Calibrator(model, output="runs/a")
            >>> _ = model(batches[0])
            >>> calibrator.close()
        """
        was_open = self._attachment.has_hooks and self._recorder.in_own_process()
        if was_open and sys.exception() is None:
            self._stream.note_end_of_pass()
        self._attachment.close()
        if was_open:
            warn_of_concerns(self._stream.snapshot())

    def __enter__(self) -> Self:
        self._attachment.in_with_block = True
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:  # warnings about a half-run model would only bury the error
            self._attachment.close()


def _encoded(run: Run) -> Tensor:
    return torch.frombuffer(bytearray(state_file.encode(run)), dtype=torch.uint8)


def decode_state(state_dict: Mapping[str, Tensor], key: str = "calibration") -> Run:
    if not isinstance(state_dict.get(key), Tensor):
        raise InputError(f"this is not a Calibrator's state_dict: it has no {key!r}")
    return state_file.decode(state_dict[key].cpu().numpy().tobytes(), "the state_dict")


def _check_same_layers(stored: Sequence[Record], own: Sequence[Record]) -> None:
    first, second = ({(r.layer, r.skipped is None) for r in records} for records in (stored, own))
    if odd := sorted({layer.name for layer, _ in first ^ second}):
        raise InputError(f"the state is of another model or selection: {name_some(odd)} differ")


@dataclass(eq=False)
class Attachment:
    """A Calibrator's hooks and stream. They outlive an object that its user has let go of."""

    model: "weakref.ref[nn.Module]"
    hooks: Hooks
    stream: LoopStream
    thread: int = field(default_factory=threading.get_ident)
    has_hooks: bool = True
    in_with_block: bool = False
    abandoned: bool = False

    def __post_init__(self) -> None:
        _OPEN.add(self)

    def close(self) -> None:
        self.stream.note_weights()
        self._detach()
        _OPEN.discard(self)
        self.stream.close()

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
        self.has_hooks = False
        self.stream.recorder.pauses += 1  # a compiled graph may still call in
        self.hooks.remove()


_OPEN: set[Attachment] = set()


def close_abandoned(model: nn.Module) -> None:
    """Close the Calibrators on this model that their user has let go of."""
    for each in list(_OPEN):
        if each.abandoned and (each.model() is model or not each.has_hooks):
            each.close()


def make_way(writer: Writer, successor_on: nn.Module | None = None) -> None:
    """Close an earlier Calibrator that holds this folder, if its user has no more need of it.

    That is one which the user has let go of. For a new Calibrator on the model `successor_on`, it
    is also one which a notebook cell made when it last ran. Any other keeps its folder.
    """
    for each in list(_OPEN):
        held = each.stream.writer
        if held is None or realpath(held.root) != realpath(writer.root):
            continue
        if not each.stream.recorder.in_own_process():
            continue
        is_rerun = not each.in_with_block and each.thread == threading.get_ident()
        gives_way = each.abandoned or (successor_on is not None and is_rerun)
        if gives_way and (writer.overwrite or not each.has_hooks or not each.stream.has_counts()):
            if not each.abandoned and each.model() is not successor_on:
                warn(f"closing the Calibrator of another model, which was writing to {held.root}")
            each.close()
