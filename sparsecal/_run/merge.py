"""Adding up the counts of several runs, or of the ranks of one."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import reduce
from statistics import fmean

from sparsecal._errors import InputError, name_some, warn
from sparsecal._run.fingerprint import same_weights
from sparsecal._run.record import Record
from sparsecal._run.run import Run
from sparsecal._run.settings import Recipe

_MUST_AGREE = ("sparsity", "dtype", "simulate", "include", "exclude", "also_masked", "recent")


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
    if any(each.recipe.mixed_passes for each in settings):
        shared["mixed_passes"] = True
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
