"""A record: all that a run knows about one layer."""

from dataclasses import dataclass, replace

import numpy as np

from sparsecal._run.histogram import EMPTY, Histogram
from sparsecal._run.layer import Layer


@dataclass(frozen=True, eq=False)
class Record:
    layer: Layer
    seen: Histogram = EMPTY
    half: Histogram = EMPTY  # the part of `seen` that came from about half of the batches
    skipped: str | None = None  # why the user's settings leave it out
    obstacle: str | None = None  # why no hook can see its inputs
    saw_padding: bool = False  # padding was counted, because no mask fitted its input
    sensitivity: float | None = None  # the loss per unit of squared input that is dropped
    bank: str | None = None  # names its group of routed experts, which share one sparsity
    bias: np.ndarray | None = None  # fp32 [out_features]
    # Read from files of values, which come before any counts: MNN's, or an unfinished run's.
    stated_threshold: float | None = None
    stated_max: float | None = None
    stated_sparsity: float | None = None  # an exported model knows this too

    @property
    def observed(self) -> bool:
        return len(self.seen.keys) > 0 or self.stated_threshold is not None

    def sparsity_at(self, threshold: float) -> float | None:
        return self.seen.sparsity_at(threshold) if self.seen.count else self.stated_sparsity

    @property
    def tokens(self) -> float:
        """How many rows of input it has seen."""
        return self.seen.count / max(self.layer.in_features, 1)

    @property
    def status(self) -> str:
        return "skipped" if self.skipped else "observed" if self.observed else "unobserved"

    @property
    def reason(self) -> str:
        if self.observed:
            return ""
        if self.seen.nonfinite:
            return "every input was NaN or infinite"
        unused = "no token was routed to it" if self.layer.role == "expert" else "it saw no input"
        return self.skipped or self.obstacle or unused

    @property
    def max(self) -> float | None:
        return self.seen.max if self.stated_max is None and len(self.seen.keys) else self.stated_max

    def gap(self, sparsity: float) -> float | None:
        """Solve on one half of the data: how far off is the sparsity on the other half?"""
        rest = self.seen.count - self.half.count
        if not rest or not self.half.count:
            return None
        threshold = self.half.threshold(sparsity)
        zeros = self.half.zeros_at(threshold)
        return abs(zeros / self.half.count - (self.seen.zeros_at(threshold) - zeros) / rest)

    def __add__(self, other: "Record") -> "Record":
        return replace(
            self,
            seen=self.seen + other.seen,
            half=self.half + other.half,
            saw_padding=self.saw_padding or other.saw_padding,
        )
