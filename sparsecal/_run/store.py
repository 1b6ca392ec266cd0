"""Reading runs from their folders, and adding up those of several ranks or data sets."""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import reduce
from pathlib import Path
from statistics import fmean

from sparsecal._errors import InputError, warn
from sparsecal._run import files, mnn, state_file
from sparsecal._run.export_manifest import is_export
from sparsecal._run.files import PathLike
from sparsecal._run.history import History
from sparsecal._run.record import Recipe, Record
from sparsecal._run.run import Run
from sparsecal._run.same_weights import same_weights
from sparsecal._utils import name_some

_MUST_AGREE: tuple[str, ...] = (
    "sparsity",
    "dtype",
    "simulate",
    "include",
    "exclude",
    "also_masked",
)
_MUST_AGREE += ("recent", "channels", "under_masks")


def differences(one: Run, other: Run) -> list[str]:
    """Every way in which two runs are not of the same model and settings."""
    first, second, found = one.settings, other.settings, []
    is_same = same_weights(first.fingerprint, second.fingerprint)
    if is_same is None and first.model != second.model:
        found.append(f"model ({first.model} and {second.model})")
    elif is_same is False:
        found.append(f"model ({first.model} and {second.model} have other weights)")
    layers = [{record.layer for record in run.records} for run in (one, other)]
    if odd := sorted({layer.name for layer in layers[0] ^ layers[1]}):
        found.append(f"layers ({name_some(odd)})")
    for setting in _MUST_AGREE:
        values = getattr(first, setting), getattr(second, setting)
        if values[0] != values[1]:
            found.append(f"{setting} ({values[0]!r} and {values[1]!r})")
    return found


def merge(one: Run, other: Run) -> Run:
    """The run that one pass over the data of both would give, or an error that says why not."""
    one, other = (run.with_records(run.counts_to("be merged")) for run in (one, other))
    for run in (one, other):
        if run.settings.refine:
            raise InputError(
                f"a run that is {run.settings.method} cannot be merged: its counts "
                "depend on its own masks. Run it once on all the data, under torchrun if needed"
            )
    if found := differences(one, other):
        raise InputError(f"these runs cannot be merged, as they differ in {'; '.join(found)}")
    tokens = one.settings.recipe.tokens
    if tokens and tokens == other.settings.recipe.tokens and one.settings.finished:
        warn("both runs saw the very same tokens, which now count double")
    if one.settings.exact or other.settings.exact:
        warn("the merged run is no longer exact: its thresholds may be up to 0.4% low")
    return pool([one, other])


def pool(runs: Sequence[Run]) -> Run:
    """Add up the counts of runs that are known to belong together."""
    by_name = [{r.layer.name: r for r in run.records} for run in runs]
    if any(each.keys() != by_name[0].keys() for each in by_name):
        raise InputError("the ranks hold different layers, so their counts cannot be pooled")
    settings = [run.settings for run in runs]
    shared = {
        key: value
        for key, value in asdict(settings[0].recipe).items()
        if all(getattr(each.recipe, key) == value for each in settings)
    }
    for flag in ("mixed_passes", "dropout"):
        if any(getattr(each.recipe, flag) for each in settings):
            shared[flag] = True
    drifts = [each.drifted_to for each in settings]
    merged = replace(
        settings[0],
        data=" + ".join(dict.fromkeys(each.data for each in settings if each.data)),
        steps=sum(each.steps for each in settings),
        finished=all(each.finished for each in settings),
        exact=False,
        drifted_to=None if None in drifts else fmean(each or 0 for each in drifts),
        recipe=Recipe(**shared),
    )
    records = (reduce(Record.__add__, (each[name] for each in by_name)) for name in by_name[0])
    return Run(tuple(records), merged)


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
