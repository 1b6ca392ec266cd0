"""An exported model as a run with no counts, which is what `show`, `compare` and `report` read."""

from typing import Any

from sparsecal._decode.packed import packed_weights, size_of
from sparsecal._decode.path import forecast
from sparsecal._loaded.quantizer import SparsecalConfig
from sparsecal._loaded.state import plan_in
from sparsecal._model.sites import find_sites
from sparsecal._run.record import Record
from sparsecal._run.run import Run
from sparsecal._run.settings import Settings


def as_run(model: Any) -> Run:
    """`model` has just been loaded from a folder."""
    stored = SparsecalConfig.from_pretrained(model.name_or_path).quantization_config
    plan, weights = plan_in(model), packed_weights(model)
    records = {
        layer: Record(layer, skipped="it is not masked")
        for site in find_sites(model)
        for layer in site.layers
    }
    for rule in plan.rules:
        records[rule.layer] = Record(
            rule.layer,
            stated_threshold=rule.threshold,
            stated_max=rule.max_value,
            stated_sparsity=rule.sparsity,
        )
    settings = Settings(
        None,
        model=stored.get("original") or type(model).__name__,
        dtype=str(model.dtype).removeprefix("torch."),
        simulate=plan.simulate,
        also_masked=tuple(r.layer.name for r in plan.rules if not r.layer.masked_by_default),
    )
    export = {
        "weights": weights,
        "bytes": size_of(model),
        "decodes": forecast(model, plan, weights),
    }
    export |= {"dense_prefix": plan.dense_prefix, "clip": plan.clip}
    return Run(tuple(records.values()), settings, export=export)
