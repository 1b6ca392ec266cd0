"""Defines what a run consists of: its settings, and a record of what it knows about each layer.

The names of the fields of `Recipe` and `Settings` are keys in calibration.safetensors.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Literal

import numpy as np

from sparsecal._errors import InputError
from sparsecal._run.channels import SUM_OF_SQUARES, ChannelStats, add_channels
from sparsecal._run.histogram import EMPTY, Histogram
from sparsecal._run.layers import Layer, Target, format_target

Allocation = Literal["uniform", "sensitivity"]
# This says how many of the last forward calls a Calibrator keeps. None keeps all of them. "auto"
# keeps all of them until the model's weights change, and the last `AUTO_RECENT` from then on.
Recent = int | Literal["auto"] | None
AUTO_RECENT = 200


@dataclass(frozen=True)
class Recipe:
    """How a run was made. A resumed run must repeat this, and later commands look it up.

    A field is None if it is unknown. The fields from `samples` on are known only to the command
    line, which cuts the text into batches itself.

    Attributes:
        pretrained: Whether the model's name is a Hub id or a folder, and not just a class name.
        ranks: How many processes the batches were divided among.
        method: The method that was asked for. An unfinished run may not have reached it yet.
        mixed_passes: Whether a Calibrator counted forward calls of both training and evaluation.
        dropout: Whether a Calibrator had to count some inputs with dropout on.
        revision: The branch, tag or commit of a model on the Hub.
        samples: The number of windows of text.
        real_tokens: The number of non-padding tokens, if some windows are shorter than `seq_len`.
        tokens: A digest of the token ids. It is not their number.
    """

    pretrained: bool | None = None
    ranks: int | None = None
    method: str | None = None
    mixed_passes: bool | None = None
    dropout: bool | None = None
    revision: str | None = None
    samples: int | None = None
    seq_len: int | None = None
    real_tokens: int | None = None
    batch_size: int | None = None
    seed: int | None = None
    tokens: str | None = None


@dataclass(frozen=True)
class Settings:
    """All that a run knows which is not about one layer.

    Attributes:
        sparsity: The target. It is None for thresholds that were read without their histograms.
        fingerprint: The fingerprint of the model's weights. See `same_weights.py`.
        data: A description of the calibration data.
        simulate: The 16-bit dtype that the inputs were rounded to, if any.
        exact: Whether the bin of each threshold was split into its values.
        refine: Whether the histograms were counted again with the masks on.
        allocate: How the target is divided among the layers.
        correct: Whether the layers have learned biases.
        refined_for: The target whose masks were on during refining, if it is not `sparsity`.
        steps: The number of batches or forward calls that were counted.
        weighs_tokens: Whether allocation allows for layers that see unequal numbers of tokens.
            Format version 1 did not. Such a run keeps its old thresholds, because its histograms
            and biases were fitted to them.
        zeros_are_free: Whether allocation aims above the target where layers have more exact zeros
            than it asks for, and plans give such layers a residual threshold. It is False in a run
            from before 0.5.0, which so keeps its thresholds and its plan.
        error_over_uniform: The error of the allocated thresholds divided by the error of uniform
            ones, measured on held-out batches.
        also_masked: The names of the heads, routers and adapters that this run masks by default.
        recent: If set, the histograms cover only about this many of the last forward calls.
        drifted_to: The sparsity on the last few forward calls, if it is far from the run's.
        channels: Whether the user asked for the statistics of each input channel.
        under_masks: Whether the model had masks on while a Calibrator counted.
    """

    sparsity: Target | None
    model: str = ""
    fingerprint: str | None = None
    dtype: str | None = None
    data: str = ""
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    simulate: str | None = None
    exact: bool = False
    refine: bool = False
    allocate: Allocation = "uniform"
    correct: bool = False
    refined_for: Target | None = None
    steps: int = 0
    finished: bool = True
    recipe: Recipe = Recipe()
    weighs_tokens: bool = True
    zeros_are_free: bool = True
    error_over_uniform: float | None = None
    also_masked: tuple[str, ...] = ()
    recent: int | None = None
    drifted_to: float | None = None
    channels: bool = False
    under_masks: bool = False

    def masks(self, layer: Layer) -> bool:
        """Say whether the run's default plan masks a layer, which is the plan without `include`."""
        return layer.masked_by_default or layer.name in self.also_masked

    def masked_or_all(self, layers: Collection[Layer]) -> list[Layer]:
        """Return the layers to average over: the masked ones, or all if none of them is masked."""
        return list(filter(self.masks, layers)) or list(layers)

    @property
    def method(self) -> str:
        """A description of how the thresholds were found, such as "sensitivity, refined"."""
        if self.sparsity is None:
            return "unknown"
        refined = "refined"
        if self.refined_for is not None:
            refined += f" for {format_target(self.refined_for)}"
        flags = {"exact": self.exact, refined: self.refine, "corrected": self.correct}
        flags["counted under masks"] = self.under_masks
        return ", ".join([self.allocate, *(name for name, is_on in flags.items() if is_on)])


def check_recent(recent: Recent) -> Recent:
    """Check the `recent` argument of a Calibrator.

    Args:
        recent: What the user gave.

    Returns:
        The same value, with any integer type converted to a plain int.

    Raises:
        InputError: If the value is not a positive whole number, "auto" or None.
    """
    if recent is None or recent == "auto":
        return recent
    if isinstance(recent, bool) or not isinstance(recent, Integral) or recent < 1:
        allowed = "a positive whole number of forward calls, 'auto' or None"
        raise InputError(f"recent must be {allowed}, not {recent!r}")
    return int(recent)


@dataclass(frozen=True, eq=False)
class Record:
    """All that a run knows about one layer. Adding two pools the statistics of their inputs.

    The `stated_` fields are read from files, and take precedence over what the histogram gives.
    They come from MNN's files, from an exported model, or from the thresholds.json and
    max_values.json of an unfinished run, which are newer than its histograms.

    Attributes:
        seen: The histogram of the magnitudes of the layer's inputs.
        half: The part of `seen` that came from about half of the batches. See `split_half_gap`.
        skipped: Why the user's settings leave the layer out, if they do.
        unsupported_reason: Why no hook can see the layer's inputs, if none can.
        saw_padding: Whether padding was counted, because no attention mask fitted the input.
        sensitivity: How much the loss grows per unit of squared input that is zeroed.
        expert_group: The name of the layer's group of routed experts, which get one sparsity.
        bias: The learned bias that corrects the masked output, fp32 [out_features].
        channels: The statistics of each input channel, if they were collected.
        stored_energy: The sum of squares of each input channel, [in_features]. Format version 3
            stores this instead of `channels`.
        stated_sparsity: The sparsity in calibration. Only an exported model states this.
    """

    layer: Layer
    seen: Histogram = EMPTY
    half: Histogram = EMPTY
    skipped: str | None = None
    unsupported_reason: str | None = None
    saw_padding: bool = False
    sensitivity: float | None = None
    expert_group: str | None = None
    bias: np.ndarray | None = None
    channels: ChannelStats | None = None
    stored_energy: np.ndarray | None = None
    stated_threshold: float | None = None
    stated_max: float | None = None
    stated_sparsity: float | None = None

    @property
    def name(self) -> str:
        """The layer's name."""
        return self.layer.name

    @property
    def observed(self) -> bool:
        """Say whether the layer can have a threshold: it saw a finite input, or one is stated."""
        return len(self.seen.keys) > 0 or self.stated_threshold is not None

    def sparsity_at(self, threshold: float) -> float | None:
        """Return the sparsity that a threshold gives. Without a histogram, it is the stated one."""
        return self.seen.sparsity_at(threshold) if self.seen.count else self.stated_sparsity

    @property
    def energy(self) -> np.ndarray | None:
        """The sum of squares of each input channel, by which int4+ chooses its residual rows."""
        return self.channels.table[SUM_OF_SQUARES] if self.channels else self.stored_energy

    @property
    def tokens(self) -> float:
        """The number of tokens whose inputs the layer has seen."""
        return self.seen.count / max(self.layer.in_features, 1)

    @property
    def status(self) -> str:
        """One of "skipped", "observed" and "unobserved"."""
        if self.skipped:
            return "skipped"
        return "observed" if self.observed else "unobserved"

    @property
    def reason(self) -> str:
        """Why the layer has no threshold. It is empty if the layer has one."""
        if self.observed:
            return ""
        if self.seen.nonfinite:
            return "every input was NaN or infinite"
        unused = "no token was routed to it" if self.layer.role == "expert" else "it saw no input"
        return self.skipped or self.unsupported_reason or unused

    @property
    def max(self) -> float | None:
        """The largest finite input magnitude, or None if it is unknown."""
        return self.seen.max if self.stated_max is None and len(self.seen.keys) else self.stated_max

    def split_half_gap(self, sparsity: float) -> float | None:
        """Measure how well a threshold from one half of the data carries over to the other half.

        Args:
            sparsity: The target for which the threshold is computed, from the first half alone.

        Returns:
            The absolute difference between that threshold's sparsities on the two halves. A large
            gap means too little data, or drift. None if either half is empty.
        """
        other_count = self.seen.count - self.half.count
        if not other_count or not self.half.count:
            return None
        threshold = self.half.threshold(sparsity)
        zeros = self.half.zeros_at(threshold)
        return abs(zeros / self.half.count - (self.seen.zeros_at(threshold) - zeros) / other_count)

    def __add__(self, other: "Record") -> "Record":
        return replace(
            self,
            channels=add_channels(self.channels, other.channels),
            seen=self.seen + other.seen,
            half=self.half + other.half,
            saw_padding=self.saw_padding or other.saw_padding,
        )
