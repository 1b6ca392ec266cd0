"""Defines `Result` and `load`, the public interface to a run. The other modules do the work."""

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

from sparsecal._errors import InputError
from sparsecal._run.evaluation import Evaluation, read_scores, stored_evaluation
from sparsecal._run.files import SWEEP, PathLike, as_path
from sparsecal._run.layers import Sparsity, format_target, public_target
from sparsecal._run.plan import (
    DEFAULT_DENSE_PREFIX,
    RULE_HAS_NO_THRESHOLDS,
    DensePrefix,
    Plan,
    is_rule,
    make_plan,
)
from sparsecal._run.run import Run
from sparsecal._run.store import load_run, merge
from sparsecal._run.summary import concerns, to_frame
from sparsecal._run.writer import save_run

if TYPE_CHECKING:
    import pandas as pd


class Result:
    """The histogram of every layer's inputs, from which the thresholds for any sparsity follow.

    Get one from `calibrate`, `Calibrator.result` or `load`. It is immutable.

    Example:
        >>> result = sparsecal.calibrate(model, batches, sparsity=0.5)
        >>> round(result.achieved_sparsity, 2)
        0.5
    """

    def __init__(self, run: Run) -> None:
        self._run = run

    @property
    def model(self) -> str:
        """The model's Hub id, folder or class name."""
        return self._run.settings.model

    @property
    def sparsity(self) -> float | dict[str, float] | None:
        """The target sparsity, or {glob: target}. None for thresholds read without histograms."""
        return public_target(self._run.settings.sparsity)

    @property
    def achieved_sparsity(self) -> float | None:
        """The masked layers' mean sparsity on the calibration data, weighted by their sizes."""
        return self._run.achieved_sparsity

    @property
    def overall_sparsity(self) -> float | None:
        """The mean sparsity over all linear layers, in which a dense layer counts as 0."""
        return self._run.overall_sparsity

    @property
    def coverage(self) -> float | None:
        """The fraction of the model's linear weights that are in layers with a threshold."""
        return self._run.coverage

    @property
    def warnings(self) -> list[str]:
        """A message for each thing that needs a second look, such as too little data."""
        return [concern.text for concern in concerns(self._run)]

    @property
    def evaluation(self) -> Evaluation | None:
        """The latest scores that `sparsecal eval` stored in this result's folder, or None."""
        return stored_evaluation(self._run)

    def thresholds(self, sparsity: Sparsity | None = None) -> dict[str, float]:
        """Return the threshold of each layer.

        Args:
            sparsity: The target to compute the thresholds for. By default, the run's own.

        Returns:
            {layer name: threshold}, in model order. Layers that saw no input are absent.

        Example:
            >>> result.thresholds(0.7)["lm_head"] > result.thresholds()["lm_head"]
            True
        """
        run = self._run if sparsity is None else self._run.with_sparsity(sparsity)
        return dict(run.thresholds)

    def max_values(self) -> dict[str, float]:
        """Return {layer name: largest finite input magnitude}.

        Example:
            >>> result.max_values()["lm_head"] > result.thresholds()["lm_head"]
            True
        """
        return dict(self._run.max_values)

    def with_sparsity(self, sparsity: Sparsity) -> "Result":
        """Compute the thresholds for another target, from the same histograms.

        Args:
            sparsity: The fraction of inputs to zero, from 0 to below 1, or {glob: fraction}.

        Returns:
            The result at that target. Learned biases fit only the old target, and are dropped.

        Example:
            >>> result.with_sparsity(0.3).sparsity
            0.3
        """
        run = self._run.with_sparsity(sparsity)
        return self if run is self._run else Result(run)

    def plan(
        self,
        *,
        dense_prefix: DensePrefix = DEFAULT_DENSE_PREFIX,
        clip: bool = False,
        include: str | Iterable[str] | None = None,
        exclude: str | Iterable[str] | None = None,
    ) -> Plan:
        """Decide once how the thresholds are applied, for `sparsify`, `evaluate` and the exports.

        Args:
            dense_prefix: How many tokens at the start of each sequence stay dense. With "prompt",
                only the tokens that are decoded one at a time are masked.
            clip: Also clamp each masked layer's input to plus or minus its max value.
            include: Globs. Mask only these layers, which may be the head, routers or adapters.
            exclude: Globs. Leave these layers dense.

        Returns:
            A plan, which can be passed wherever a result is accepted.

        Example:
            >>> result.plan(include="*.mlp.*", clip=True)
            <Plan: 6 layers, dense_prefix=1, clip=True>
        """
        return make_plan(
            self._run, dense_prefix=dense_prefix, clip=clip, include=include, exclude=exclude
        )

    def to_frame(self) -> "pd.DataFrame":
        """Return a frame with one row per layer, indexed by name. docs/api.md explains the columns.

        Example:
            >>> result.to_frame().loc["lm_head", "role"]
            'head'
        """
        return to_frame(self._run)

    def histogram(self, layer: str) -> "pd.DataFrame":
        """Return one layer's histogram of input magnitudes, with a row for each occupied bin.

        `count` is the number of inputs x with `low <= |x| < high`. Zeros are in the bin whose
        `low` is 0. NaN and infinite inputs are in no bin.

        Args:
            layer: The layer's name.

        Example:
            >>> bins = result.histogram("lm_head")
            >>> bool(bins["count"].sum() == result.to_frame().loc["lm_head", "count"])
            True
        """
        self._run.require_counts("give a histogram")
        return self._run.counted_record(layer).seen.to_frame()

    def channels(self, layer: str) -> "pd.DataFrame":
        """Return a row for each input channel of one layer. The run needs `channels=True`.

        The columns are `max` (the largest magnitude), `rms` (the root mean square) and `active`
        (the fraction of tokens where the channel is not zero). NaN and infinities are left out.

        Args:
            layer: The layer's name.

        Example:
            >>> measured = sparsecal.calibrate(model, batches, channels=True)
            >>> measured.channels("model.layers.0.mlp.down_proj").shape
            (48, 3)
        """
        self._run.require_counts("describe its channels")
        if (channels := self._run.counted_record(layer).channels) is None:
            raise InputError(
                f"the run has no statistics of the channels of {layer}: calibrate with "
                "channels=True, or with --channels"
            )
        return channels.to_frame()

    def history(self) -> "pd.DataFrame":
        """Return how each layer's values moved during the run, with one row per layer and update.

        The columns that start with `interval_` cover only the inputs since the previous update.

        Example:
            >>> list(result.history().columns[:4])
            ['step', 'name', 'threshold', 'max']
        """
        return self._run.history.to_frame()

    def sweep_frame(self) -> "pd.DataFrame | None":
        """Return the scores that `sparsecal sweep` stored in this result's folder, or None.

        Example:
            >>> result.sweep_frame() is None
            True
        """
        import pandas as pd

        rows = read_scores(self._run, SWEEP)
        return None if rows is None else pd.DataFrame(rows)

    def merge(self, other: "Result") -> "Result":
        """Add the histograms of another result to those of this one.

        Args:
            other: A result of the same model and settings, on other data.

        Returns:
            The result that one run over the data of both would give.

        Raises:
            InputError: If the models or settings differ, or if either run was refined.

        Example:
            >>> first, rest = (sparsecal.calibrate(model, b) for b in (batches[:1], batches[1:]))
            >>> first.merge(rest).thresholds() == result.thresholds()
            True
        """
        return Result(merge(self._run, run_of(other)))

    def save(self, folder: PathLike, *, overwrite: bool = False) -> None:
        """Write a run's folder, which `load` and the commands open.

        Args:
            folder: Where to write.
            overwrite: Replace a run that is there already.

        Example:
            >>> result.save("runs/a")
        """
        save_run(self._run, as_path(folder), overwrite)

    def __repr__(self) -> str:
        run = self._run
        parts = [f"{len(run.thresholds)} of {len(run.records)} layers"]
        if run.settings.sparsity is not None:
            parts.append(f"sparsity={format_target(run.settings.sparsity)}")
        fractions = {"achieved_sparsity": run.achieved_sparsity, "coverage": run.coverage}
        parts += [f"{key}={value:.3g}" for key, value in fractions.items() if value is not None]
        return f"<Result {self.model}: {', '.join(parts)}, {run.settings.method}>"

    def _repr_html_(self) -> str:
        # This import waits until it is needed, because it loads pandas, which is slow.
        from sparsecal._report.html import render

        return render("summary.html", self._run)


def run_of(source: Result | Plan | PathLike) -> Run:
    """Get the run behind a user's argument.

    Args:
        source: A result, a plan that was made from a result, or the path of a run's folder.

    Returns:
        The run. For a path, it is loaded from the disk.

    Raises:
        InputError: If the argument has no run behind it, as with a stored plan or a rule.
    """
    if isinstance(source, Result):
        return source._run
    if isinstance(source, Plan) and source.run is not None:
        return source.run
    if isinstance(source, str | os.PathLike):
        return load_run(source)
    if is_rule(source):
        raise InputError(RULE_HAS_NO_THRESHOLDS)
    actual = "a stored plan, which has none" if isinstance(source, Plan) else type(source).__name__
    raise InputError(f"this needs counts: pass a result or a run's folder, not {actual}")


def load(folder: PathLike) -> Result:
    """Open a run's folder, finished or not. Call it again to see a live run's newer counts.

    Args:
        folder: A run's folder. Thresholds without histograms, as MNN writes them, are read
            too: give the JSON file, or its folder.

    Returns:
        The run's result.

    Example:
        >>> result.save("runs/a")
        >>> sparsecal.load("runs/a").thresholds() == result.thresholds()
        True
    """
    return Result(load_run(folder))
