"""Loads runs from their folders, and merges the runs of several ranks or data sets."""

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import reduce
from pathlib import Path
from statistics import fmean

from sparsecal._errors import InputError, warn
from sparsecal._run import files, mnn, state_file
from sparsecal._run.export_manifest import is_export
from sparsecal._run.files import PathLike
from sparsecal._run.history import History
from sparsecal._run.record import Recipe, Record, Settings
from sparsecal._run.run import Run
from sparsecal._run.same_weights import same_weights
from sparsecal._utils import name_some

# The histograms of two runs can be added only if the runs agree in these settings.
_MUST_AGREE = ["sparsity", "dtype", "simulate", "include", "exclude", "also_masked"]
_MUST_AGREE += ["recent", "channels", "under_masks"]


def differences(one: Run, other: Run) -> list[str]:
    """List the differences that keep two runs from being merged, or one from resuming the other.

    Args:
        one, other: The runs to compare.

    Returns:
        A phrase for each difference, such as "sparsity (0.5 and 0.6)". The list is empty if the
        runs are of the same model and settings.
    """
    first, second, phrases = one.settings, other.settings, []
    is_same = same_weights(first.fingerprint, second.fingerprint)
    if is_same is None and first.model != second.model:
        phrases.append(f"model ({first.model} and {second.model})")
    elif is_same is False:
        phrases.append(f"model ({first.model} and {second.model} have other weights)")
    layers = [{record.layer for record in run.records} for run in (one, other)]
    if unshared := sorted({layer.name for layer in layers[0] ^ layers[1]}):
        phrases.append(f"layers ({name_some(unshared)})")
    for setting in _MUST_AGREE:
        values = getattr(first, setting), getattr(second, setting)
        if values[0] != values[1]:
            phrases.append(f"{setting} ({values[0]!r} and {values[1]!r})")
    return phrases


def merge(one: Run, other: Run) -> Run:
    """Check that two runs belong together, and add up their histograms.

    Args:
        one, other: Runs of the same model and settings, on different data.

    Returns:
        The run that one sweep over the data of both would give.

    Raises:
        InputError: If the runs differ in more than their data, or if either was refined.
    """
    one, other = (run.with_records(run.records_to_solve("be merged")) for run in (one, other))
    for run in (one, other):
        if run.settings.refine:
            raise InputError(
                f"a run that is {run.settings.method} cannot be merged: its counts "
                "depend on its own masks. Run it once on all the data, under torchrun if needed"
            )
    if phrases := differences(one, other):
        raise InputError(f"these runs cannot be merged, as they differ in {'; '.join(phrases)}")
    digest = one.settings.recipe.tokens
    if digest and digest == other.settings.recipe.tokens and one.settings.finished:
        warn("both runs saw the very same tokens, which now count double")
    if one.settings.exact or other.settings.exact:
        warn("the merged run is no longer exact: its thresholds may be up to 0.4% low")
    return pool([one, other])


def pool(runs: Sequence[Run]) -> Run:
    """Add up the histograms of runs that are known to belong together, such as those of ranks.

    Args:
        runs: One or more runs with the same layers.

    Returns:
        A run with the summed histograms and steps, and no history. Its recipe keeps the fields in
        which all the runs agree.

    Raises:
        InputError: If the runs have different layers.
    """
    by_name = [{record.name: record for record in run.records} for run in runs]
    if any(records.keys() != by_name[0].keys() for records in by_name):
        raise InputError("the ranks hold different layers, so their counts cannot be pooled")
    recipes = [asdict(run.settings.recipe) for run in runs]
    common = dict(set.intersection(*(set(recipe.items()) for recipe in recipes)))
    # These two flags cause warnings, which apply to the sum if they apply to any part.
    for flag in ("mixed_passes", "dropout"):
        if any(recipe[flag] for recipe in recipes):
            common[flag] = True
    drifts = [run.settings.drifted_to for run in runs]
    settings = replace(
        runs[0].settings,
        data=" + ".join(dict.fromkeys(run.settings.data for run in runs if run.settings.data)),
        steps=sum(run.settings.steps for run in runs),
        finished=all(run.settings.finished for run in runs),
        exact=False,
        drifted_to=None if None in drifts else fmean(drift or 0 for drift in drifts),
        recipe=Recipe(**common),
    )
    pooled = (reduce(Record.__add__, (records[name] for records in by_name)) for name in by_name[0])
    return Run(tuple(pooled), settings)


def load_run(folder: PathLike) -> Run:
    """Load a run from a user's path.

    Args:
        folder: A run's folder or its state file, a folder with the shards of several ranks, or
            thresholds without histograms, as MNN writes them. Those are a JSON file or its folder.

    Returns:
        The run. If it is unfinished, it has the newest thresholds that were written.

    Raises:
        InputError: If the path holds no run, or a damaged one.
    """
    path = files.as_path(folder).absolute()
    if path.name == files.STATE:
        path = path.parent
    if (path / files.STATE).is_file():
        return _with_newest_values(read_state(path))
    if files.rank_folders(path):
        return _pool_ranks(path)
    if (file := path / files.THRESHOLDS if path.is_dir() else path).is_file():
        # This run gets no `folder`, so that no scores are ever written beside MNN's files.
        return Run(mnn.read(file), Settings(sparsity=None))
    if not path.exists():
        raise InputError(f"{folder} does not exist")
    if is_export(path):
        raise InputError(f"{folder} is an exported model, which has no counts: give its run")
    raise InputError(f"{folder} holds no run: there is no {files.STATE} or {files.THRESHOLDS}")


def read_state(folder: Path) -> Run:
    """Read the run in a folder from its state file and history alone, ignoring thresholds.json."""
    path = folder / files.STATE
    history = History.from_file(folder / files.HISTORY)
    return replace(state_file.decode(path.read_bytes(), path), history=history, folder=folder)


def _with_newest_values(run: Run) -> Run:
    """Give an unfinished run the values in its thresholds.json and max_values.json.

    Until a run finishes, those two small files are written more often than its state file.
    """
    if run.settings.finished or run.folder is None:
        return run
    thresholds = _read_values(run.folder / files.THRESHOLDS)
    maxima = _read_values(run.folder / files.MAX_VALUES)
    if not thresholds or (thresholds, maxima) == (run.thresholds, run.max_values):
        return run
    records = (
        replace(r, stated_threshold=thresholds.get(r.name), stated_max=maxima.get(r.name))
        for r in run.records
    )
    return replace(run, records=tuple(records))


def _read_values(path: Path) -> dict[str, float]:
    """Read {layer name: value}. A missing or damaged file gives {}, as the histograms suffice."""
    values = files.read_json_object(path)
    is_valid = all(isinstance(x, int | float) and 0 <= x < math.inf for x in values.values())
    return values if is_valid else {}


def _pool_ranks(folder: Path) -> Run:
    """Add up the shards that the ranks of a distributed run have saved in a folder."""
    shards = [read_state(path) for path in files.rank_folders(folder).values()]
    if any(_with_newest_values(shard).has_older_counts for shard in shards):
        warn(f"the ranks' counts in {folder} are up to 30 seconds older than their thresholds.json")
    pooled = pool(shards)
    settings, ranks = pooled.settings, shards[0].settings.recipe.ranks or len(shards)
    if len(shards) < ranks:
        warn(f"only {len(shards)} of {ranks} ranks have saved counts in {folder}")
        settings = replace(settings, finished=False)
    return Run(pooled.records, settings, shards[0].history, folder)
