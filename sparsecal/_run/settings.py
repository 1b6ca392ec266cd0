"""What a run was asked to do, on what, and how far it got."""

from dataclasses import dataclass
from numbers import Integral
from typing import Literal

from sparsecal._errors import InputError
from sparsecal._run.layer import Layer
from sparsecal._run.targets import Target, in_words

Allocation = Literal["uniform", "sensitivity"]


@dataclass(frozen=True)
class Recipe:
    """What a resumed run must repeat, and what later commands remember. None means unknown."""

    pretrained: bool | None = None  # whether the model's name is a Hub id or a folder
    ranks: int | None = None  # how many processes shared the batches
    method: str | None = None  # the method asked for, which an unfinished run has yet to reach
    mixed_passes: bool | None = None  # a Calibrator counted both training and evaluation passes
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
        return ", ".join([self.allocate, *(name for name, is_on in flags.items() if is_on)])


def check_recent(recent: int | None) -> int | None:
    if recent is None:
        return None
    if isinstance(recent, bool) or not isinstance(recent, Integral) or recent < 1:
        raise InputError(f"recent must be a whole number of passes, from 1, or None: {recent!r}")
    return int(recent)
