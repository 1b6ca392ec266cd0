"""Remembers which path decoded a model's last token, and warns if that was not the fastest."""

from dataclasses import dataclass
from typing import Literal
from weakref import WeakKeyDictionary

from torch import nn

from sparsecal._errors import warn


@dataclass(frozen=True)
class Decoding:
    path: Literal["fused step", "layer by layer", "dense"]
    reason: str


FUSED = Decoding("fused step", "its family has one, and it decodes one sequence")
WITHOUT_KERNELS = Decoding("dense", "the masks were applied without kernels=True")
NOT_YET = "no token has been decoded yet"


class Report:
    def __init__(self) -> None:
        self.last: Decoding | None = None
        self._warned_of = {FUSED}

    def note(self, decoding: Decoding) -> None:
        self.last = decoding
        if decoding not in self._warned_of:
            self._warned_of.add(decoding)
            if decoding.path == "dense":
                warn(f"nothing gets faster: {decoding.reason}")
            else:
                warn(f"decoding layer by layer, slower than the fused step: {decoding.reason}")


_REPORTS: WeakKeyDictionary[nn.Module, Report] = WeakKeyDictionary()


def report_of(model: nn.Module) -> Report:
    return _REPORTS.setdefault(model, Report())
