"""Reading a run from its folder, and writing it to one."""

import json
import math
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from sparsecal._errors import InputError, warn
from sparsecal._run import files, mnn, state_file
from sparsecal._run.claim import Claim
from sparsecal._run.files import PathLike
from sparsecal._run.history import History
from sparsecal._run.manifest import is_export
from sparsecal._run.merge import pool
from sparsecal._run.run import Run
from sparsecal._run.scores import read_scores, write_scores
from sparsecal._run.writer import write_final


def load_run(folder: PathLike) -> Run:
    """A run's folder, the folders of its ranks, or thresholds without counts, as MNN writes."""
    path = files.as_path(folder).absolute()
    if path.name == files.STATE:
        path = path.parent
    if (path / files.STATE).is_file():
        return _with_newest_values(read_state(path))
    if files.rank_folders(path):
        return _pool_ranks(path)
    if (file := path / files.THRESHOLDS if path.is_dir() else path).is_file():
        records, settings = mnn.read(file)
        return Run(tuple(records), settings)  # with no `folder`, no scores are written there
    if not path.exists():
        raise InputError(f"{folder} does not exist")
    if is_export(path):
        raise InputError(f"{folder} is an exported model, which has no counts: give its run")
    raise InputError(f"{folder} holds no run: there is no {files.STATE} or {files.THRESHOLDS}")


def read_state(folder: Path) -> Run:
    path = folder / files.STATE
    history = History.from_file(folder / files.HISTORY)
    return replace(state_file.decode(path.read_bytes(), path), history=history, folder=folder)


def _with_newest_values(run: Run) -> Run:
    """Until a run ends, its two small files are written more often than its counts."""
    if run.settings.finished or run.folder is None:
        return run
    thresholds, maxima = (_values_in(run.folder / n) for n in (files.THRESHOLDS, files.MAX_VALUES))
    if not thresholds or (thresholds, maxima) == (run.thresholds, run.max_values):
        return run
    records = (
        replace(
            r, stated_threshold=thresholds.get(name := r.layer.name), stated_max=maxima.get(name)
        )
        for r in run.records
    )
    return replace(run, records=tuple(records))


def _values_in(path: Path) -> dict[str, float]:
    """Nothing if the file is missing or damaged, since the counts can stand in for it."""
    with suppress(OSError, ValueError, AttributeError, TypeError, RecursionError):
        values = json.loads(path.read_bytes())
        if all(0 <= value < math.inf for value in values.values()):
            return values
    return {}


def _pool_ranks(folder: Path) -> Run:
    shares = [read_state(path) for path in files.rank_folders(folder).values()]
    if any(_with_newest_values(share).has_older_counts for share in shares):
        warn(f"the ranks' counts in {folder} are up to 30 seconds older than their thresholds.json")
    pooled = pool(shares)
    settings, ranks = pooled.settings, shares[0].settings.recipe.ranks or len(shares)
    if len(shares) < ranks:
        warn(f"only {len(shares)} of {ranks} ranks have saved counts in {folder}")
        settings = replace(settings, finished=False)
    return Run(pooled.records, settings, shares[0].history, folder)


def save_run(run: Run, folder: Path, overwrite: bool) -> None:
    """Write a whole folder: the state, the history and any stored scores."""
    with Claim(folder, overwrite).acquire() as claim:
        scores = {name: read_scores(run, name) for name in (files.EVALUATION, files.SWEEP)}
        write_final(run, claim)
        for name, stored in scores.items():
            if stored is not None:
                write_scores(replace(run, folder=folder), name, stored)
