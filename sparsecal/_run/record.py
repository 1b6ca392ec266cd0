"""What a run holds: its settings, and a record of all that it knows about each layer."""

from dataclasses import dataclass, replace
from numbers import Integral
from typing import Literal

import numpy as np

from sparsecal._errors import InputError
from sparsecal._run.channels import SUM_OF_SQUARES, ChannelStats, add_channels
from sparsecal._run.histogram import EMPTY, Histogram
from sparsecal._run.layers import Layer, Target, in_words

Allocation = Literal["uniform", "sensitivity"]
# How many of the last forward calls a Calibrator keeps. None keeps all of them. "auto" keeps all
# of them until the model's weights change, and the last `AUTO_RECENT` from then on.
Recent = int | Literal["auto"] | None
AUTO_RECENT = 200


@dataclass(frozen=True)
class Recipe:
    """What a resumed run must repeat, and what later commands remember. None means unknown."""

    pretrained: bool | None = None  # whether the model's name is a Hub id or a folder
    ranks: int | None = None  # how many processes shared the batches
    method: str | None = None  # the method asked for, which an unfinished run has yet to reach
    mixed_passes: bool | None = None  # a Calibrator counted both training and evaluation passes
    dropout: bool | None = None  # a Calibrator had to count some inputs with dropout on
    revision: str | None = None  # the branch, tag or commit of a model on the Hub
    # The rest are known only to the command line, which cuts the text into batches itself.
    samples: int | None = None
    seq_len: int | None = None
    real_tokens: int | None = None  # in all samples, if some are shorter than `seq_len`
    batch_size: int | None = None
    seed: int | None = None
    tokens: str | None = None  # a digest of the token ids


@dataclass(frozen=True)
class Settings:
    sparsity: Target | None  # None for thresholds that came without their counts
    model: str = ""
    fingerprint: str | None = None  # of the model's weights
    dtype: str | None = None
    data: str = ""
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    simulate: str | None = None
    exact: bool = False
    refine: bool = False
    allocate: Allocation = "uniform"
    correct: bool = False
    refined_for: Target | None = None  # the target that the counts were refined for, if another
    steps: int = 0
    finished: bool = True
    recipe: Recipe = Recipe()
    # Whether allocation allows for layers that see unequal numbers of tokens. That of format
    # version 1 did not, and such a run keeps its thresholds: its counts and biases fit them.
    weighs_tokens: bool = True
    error_over_uniform: float | None = None  # of the allocation, on batches that it did not fit on
    also_masked: tuple[str, ...] = ()  # heads, routers and adapters that this run masks by default
    recent: int | None = None  # the counts are of about this many last passes, and not of all
    drifted_to: float | None = None  # the sparsity of the last few passes, if it is far off
    channels: bool = False  # the user asked for the statistics of each input channel
    under_masks: bool = False  # a Calibrator counted while the model had masks on

    def masks(self, layer: Layer) -> bool:
        """Whether the layer is masked when no `include` says otherwise."""
        return layer.masked_by_default or layer.name in self.also_masked

    @property
    def method(self) -> str:
        if self.sparsity is None:
            return "unknown"
        refined = "refined"
        if self.refined_for is not None:
            refined += f" for {in_words(self.refined_for)}"
        flags = {"exact": self.exact, refined: self.refine, "corrected": self.correct}
        flags["counted under masks"] = self.under_masks
        return ", ".join([self.allocate, *(name for name, is_on in flags.items() if is_on)])


def check_recent(recent: Recent) -> Recent:
    if recent is None or recent == "auto":
        return recent
    if isinstance(recent, bool) or not isinstance(recent, Integral) or recent < 1:
        raise InputError(
            f"recent must be a whole number of forward calls from 1, 'auto' or None: {recent!r}"
        )
    return int(recent)


@dataclass(frozen=True, eq=False)
class Record:
    layer: Layer
    seen: Histogram = EMPTY
    half: Histogram = EMPTY  # the part of `seen` that came from about half of the batches
    skipped: str | None = None  # why the user's settings leave it out
    unsupported_reason: str | None = None  # why no hook can see its inputs
    saw_padding: bool = False  # padding was counted, because no mask fitted its input
    sensitivity: float | None = None  # the loss per unit of squared input that is dropped
    expert_group: str | None = None  # names its group of routed experts, which share one sparsity
    bias: np.ndarray | None = None  # fp32 [out_features]
    channels: ChannelStats | None = None
    stored_energy: np.ndarray | None = None  # what format version 3 has in place of `channels`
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
    def energy(self) -> np.ndarray | None:
        """The sum of each input channel's squares, by which int4+ chooses its residual rows."""
        return self.channels.table[SUM_OF_SQUARES] if self.channels else self.stored_energy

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
        return self.skipped or self.unsupported_reason or unused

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
            channels=add_channels(self.channels, other.channels),
            seen=self.seen + other.seen,
            half=self.half + other.half,
            saw_padding=self.saw_padding or other.saw_padding,
        )
