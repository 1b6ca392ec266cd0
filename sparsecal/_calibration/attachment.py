"""The Calibrators that are open in this process, and when a new one replaces an old one."""

import threading
import weakref
from dataclasses import dataclass, field
from os.path import realpath

from torch import nn

from sparsecal._calibration.loop import LoopStream
from sparsecal._errors import warn
from sparsecal._hooks.tap import Tap
from sparsecal._run.claim import Claim


@dataclass(eq=False)
class Attachment:
    """A Calibrator's hooks and stream. They outlive an object that its user has let go of."""

    model: "weakref.ref[nn.Module]"
    tap: Tap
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
        if self.stream.claim is None:
            self._detach()
            _OPEN.discard(self)
        elif any(each.model == self.model for each in others):
            self._detach()
            self.stream.close_soon()

    def _detach(self) -> None:
        self.has_hooks = False
        self.stream.recorder.pauses += 1  # a compiled graph may still call in
        self.tap.remove()


_OPEN: set[Attachment] = set()


def close_abandoned(model: nn.Module) -> None:
    """Close the Calibrators on this model that their user has let go of."""
    for each in list(_OPEN):
        if each.abandoned and (each.model() is model or not each.has_hooks):
            each.close()


def make_way(claim: Claim, successor_on: nn.Module | None = None) -> None:
    """Close an earlier Calibrator that holds this folder, if its user has no more need of it.

    That is one which the user has let go of. For a new Calibrator on the model `successor_on`, it
    is also one which a notebook cell made when it last ran. Any other keeps its folder.
    """
    for each in list(_OPEN):
        held = each.stream.claim
        if held is None or realpath(held.root) != realpath(claim.root):
            continue
        if not each.stream.recorder.in_own_process():
            continue
        is_rerun = not each.in_with_block and each.thread == threading.get_ident()
        gives_way = each.abandoned or (successor_on is not None and is_rerun)
        if gives_way and (claim.overwrite or not each.has_hooks or not each.stream.has_counts()):
            if not each.abandoned and each.model() is not successor_on:
                warn(f"closing the Calibrator of another model, which was writing to {held.root}")
            each.close()
