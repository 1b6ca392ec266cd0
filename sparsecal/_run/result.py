"""The public face of a run. The work is done in the files beside this one."""

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

from sparsecal._errors import InputError
from sparsecal._run.evaluation import Evaluation, read_scores, stored_evaluation
from sparsecal._run.files import SWEEP, PathLike, as_path
from sparsecal._run.layers import Sparsity, as_given, in_words
from sparsecal._run.plan import DEFAULT_DENSE_PREFIX, NO_RULE, DensePrefix, Plan, is_rule, make_plan
from sparsecal._run.run import Run
from sparsecal._run.store import load_run, merge
from sparsecal._run.summary import concerns, to_frame
from sparsecal._run.writer import save_run

if TYPE_CHECKING:
    import pandas as pd


class Result:
    """The counts of every layer, from which the thresholds for any sparsity follow.

    Get one from `calibrate`, `Calibrator.result` or `load`. It never changes.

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
        """The target, or {glob: target}. None for thresholds that were read without counts."""
        return as_given(self._run.settings.sparsity)

    @property
    def achieved_sparsity(self) -> float | None:
        """The masked layers' sparsity on the calibration data, weighted by weight count."""
        return self._run.achieved_sparsity

    @property
    def overall_sparsity(self) -> float | None:
        """The same over all linear layers, where those that stay dense have no zeros."""
        return self._run.overall_sparsity

    @property
    def coverage(self) -> float | None:
        """The share of the model's linear weights that have a threshold."""
        return self._run.coverage

    @property
    def warnings(self) -> list[str]:
        """Everything that deserves a second look, from ties to too little data."""
        return [concern.text for concern in concerns(self._run)]

    @property
    def evaluation(self) -> Evaluation | None:
        """What `sparsecal eval` stored in the folder that this result was loaded from."""
        return stored_evaluation(self._run)

    def thresholds(self, sparsity: Sparsity | None = None) -> dict[str, float]:
        """{layer name: threshold}, in model order. Layers that saw no input are absent.

        Args:
            sparsity: Another target than the run's own.

        Example:
            >>> result.thresholds(0.7)["lm_head"] > result.thresholds()["lm_head"]
            True
        """
        return dict((self if sparsity is None else self.with_sparsity(sparsity))._run.thresholds)

    def max_values(self) -> dict[str, float]:
        """{layer name: largest finite input magnitude}.

        Example:
            >>> result.max_values()["lm_head"] > result.thresholds()["lm_head"]
            True
        """
        return dict(self._run.max_values)

    def with_sparsity(self, sparsity: Sparsity) -> "Result":
        """The same counts at another target. A learned bias fits one target, so it is dropped.

        Args:
            sparsity: The share of inputs to zero, from 0 to below 1, or {glob: share}.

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

        Example:
            >>> result.plan(include="*.mlp.*", clip=True)
            <Plan: 6 layers, dense_prefix=1, clip=True>
        """
        return make_plan(
            self._run, dense_prefix=dense_prefix, clip=clip, include=include, exclude=exclude
        )

    def to_frame(self) -> "pd.DataFrame":
        """One row a layer, indexed by name. docs/api.md explains the columns.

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
        """One row a layer and update: the running values, and those of that interval alone.

        Example:
            >>> list(result.history().columns[:4])
            ['step', 'name', 'threshold', 'max']
        """
        return self._run.history.to_frame()

    def sweep_frame(self) -> "pd.DataFrame | None":
        """What `sparsecal sweep` stored in the folder that this result was loaded from.

        Example:
            >>> result.sweep_frame() is None
            True
        """
        import pandas as pd

        rows = read_scores(self._run, SWEEP)
        return None if rows is None else pd.DataFrame(rows)

    def merge(self, other: "Result") -> "Result":
        """The result of one run over the data of both.

        Args:
            other: A result of the same model and settings, on other data.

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
        shares = {key: getattr(self, key) for key in ("achieved_sparsity", "coverage")}
        figures = [f"{key}={share:.3g}" for key, share in shares.items() if share is not None]
        if run.settings.sparsity is not None:
            figures.insert(0, f"sparsity={in_words(run.settings.sparsity)}")
        layers = f"{len(run.thresholds)} of {len(run.records)} layers"
        return f"<Result {self.model}: {', '.join([layers, *figures, run.settings.method])}>"

    def _repr_html_(self) -> str:
        from sparsecal._report.html import render  # late, since pandas is slow to import

        return render("summary.html", self._run)


def run_of(source: Result | Plan | PathLike) -> Run:
    """The run behind a result, a plan or a folder."""
    if isinstance(source, Result):
        return source._run
    if isinstance(source, Plan) and source.run is not None:
        return source.run
    if isinstance(source, str | os.PathLike):
        return load_run(source)
    if is_rule(source):
        raise InputError(NO_RULE)
    what = "a stored plan, which has none" if isinstance(source, Plan) else type(source).__name__
    raise InputError(f"this needs counts: pass a result or a run's folder, not {what}")


def load(folder: PathLike) -> Result:
    """Open a run's folder, finished or not. Call it again to see a live run's newer counts.

    Args:
        folder: A run's folder. Thresholds without their counts, as MNN writes them, are read
            too: give the JSON file, or its folder.

    Example:
        >>> result.save("runs/a")
        >>> sparsecal.load("runs/a").thresholds() == result.thresholds()
        True
    """
    return Result(load_run(folder))
