"""A run summed up: its headline figures, and a table of its layers."""

import math
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from sparsecal._run.concerns import concerns
from sparsecal._run.record import Record
from sparsecal._run.run import Run
from sparsecal._run.scores import stored_evaluation
from sparsecal._run.targets import as_given

if TYPE_CHECKING:
    import pandas as pd

_INT8_MAX = 127


def summary(run: Run) -> dict[str, Any]:
    """The headline facts, as JSON values."""
    settings, evaluation = run.settings, stored_evaluation(run)
    return {
        "model": settings.model,
        "data": settings.data,
        "dtype": settings.dtype,
        "method": settings.method,
        "simulate": settings.simulate,
        "steps": settings.steps,
        "finished": settings.finished,
        "sparsity": as_given(settings.sparsity),
        "achieved_sparsity": run.achieved_sparsity,
        "overall_sparsity": run.overall_sparsity,
        "coverage": run.coverage,
        "layers": len(run.records),
        "observed": len(run.thresholds),
        "gap": run.mean_gap,
        "evaluation": evaluation and asdict(evaluation),
        "warnings": [concern.text for concern in concerns(run)],
    } | dict(run.export or {})


def _row(run: Run, record: Record) -> dict[str, Any]:
    name, seen = record.layer.name, record.seen
    threshold = run.thresholds.get(name, math.nan)
    sparsity = record.sparsity_at(threshold)
    largest = math.nan if record.max is None else record.max
    return {
        "name": name,
        "threshold": threshold,
        "max": largest,
        "sparsity": math.nan if sparsity is None else sparsity,
        "count": seen.count,
        "nonfinite": seen.nonfinite,
        "status": record.status,
        "reason": record.reason,
        "role": record.layer.role,
        "weights": record.layer.weights,
        "gap": run.gaps.get(name, math.nan),
        "int8_scale": largest / _INT8_MAX,
        "p99_99": seen.threshold(0.9999) if seen.count else math.nan,
        "sensitivity": record.sensitivity or math.nan,
    }


def to_frame(run: Run) -> "pd.DataFrame":
    """One row a layer, indexed by name. docs/api.md explains the columns."""
    import pandas as pd

    return pd.DataFrame([_row(run, record) for record in run.records]).set_index("name")
