"""Writes the text of an exported folder's model card, its README.md.

The card may be published, so it names no local path or private file, and shows only scores that
were measured on this model with this plan.
"""

import os
import re
from dataclasses import replace
from pathlib import PurePath, PureWindowsPath
from typing import Any

from huggingface_hub import ModelCardData
from torch import nn

from sparsecal._errors import InputError
from sparsecal._hf.acceleration.switch import expected_decoding
from sparsecal._hf.checkpoints.origin import Origin
from sparsecal._hf.quantization.quantize_model import quantization_scheme_of
from sparsecal._hf.serialization.saved_config import SCORES_HEADING, TITLE, TUNED_ROW
from sparsecal._model.fingerprint import has_other_weights
from sparsecal._model.hook_points import find_hook_points
from sparsecal._run.evaluation import Evaluation, format_scores, stored_evaluation
from sparsecal._run.plan import Plan, make_plan, mean_sparsity
from sparsecal._utils import name_some

_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
# This matches how a run describes the bundled text, or a dataset on the Hub.
_PUBLIC_DATA = re.compile(
    rf"(bundled \w+ text(, )?)+|{_HUB_ID.pattern}( \([^()]*\))?(, replies only)?"
)
_YES_OR_NO = {True: "yes", False: "no", None: "not known"}
_OUR_SERVER = "sparsecal serve FOLDER"
_OTHER_SERVER = "transformers serve FOLDER --trust-remote-code"
_USAGE = """
It needs the sparsecal package, which skips the weights of near-zero activations while decoding.

```python
import sparsecal

model = sparsecal.load_model(folder)
```

transformers' Auto classes load it too, with `trust_remote_code=True`. The only code in this folder,
`configuration_sparsecal.py`, imports sparsecal. To serve a language model over OpenAI's protocol:

```sh
{serve}
```
"""


def hub_id(model: Any) -> str | None:
    """Return the Hub id that the model was loaded from, or None if it came from anywhere else."""
    source = model.name_or_path
    # Unlike Path.exists, os.path.exists never raises.
    return source if _HUB_ID.fullmatch(source) and not os.path.exists(source) else None  # noqa: PTH110


def card(original: Any, origin: Origin, saved: nn.Module, plan: Plan, has_engine: bool) -> str:
    """Return the model card, as Markdown with a YAML header.

    Args:
        original: The model that the export was made from.
        origin: The original's checkpoint, which gives the licence and other metadata.
        saved: The sparse, and perhaps quantized, model that is exported.
        plan: The exported thresholds and their options.
        has_engine: Whether the folder has an engine.json, which `sparsecal serve` needs.
    """
    source, sparsity = original.name_or_path, mean_sparsity(plan.rules)
    metadata = origin.card_metadata()
    if hub_id(original):
        metadata["base_model"] = source
    else:
        # Only the last part of a local path is shown, whichever kind of slash the path has.
        source = PureWindowsPath(PurePath(source)).name
    facts: dict[str, Any] = {}
    if source:
        facts["made from"] = _code_span(source)
        facts[TUNED_ROW] = _YES_OR_NO[origin.differs_from(original)]
    if sparsity is not None:
        facts["sparsity of the masked layers, in calibration"] = f"{sparsity:.3f}"
    if plan.run:
        settings = plan.run.settings
        facts["method"] = settings.method
        facts["calibration data"] = _public_name(settings.data) if settings.data else ""
    facts |= {
        "masked layers": len(plan.rules),
        "dense tokens at the start of a sequence": str(plan.dense_prefix),
        "inputs clipped": "yes" if plan.clip else "no",
        **_quantization_facts(saved),
        "one sequence decodes": expected_decoding(saved, plan, quantization_scheme_of(saved)),
    }
    usage = _USAGE.format(serve=_OUR_SERVER if has_engine else _OTHER_SERVER)
    tags = ["sparsecal", "activation-sparsity"]
    header = ModelCardData(library_name="transformers", tags=tags, **metadata).to_yaml()
    lines = ["---", header, "---", "", TITLE, usage, *_table(facts)]
    if scores := _stored_scores(original, plan):
        data = f" on {_public_name(scores.data)}" if scores.data else ""
        weights = scores.weights or "the original"
        caption = f"Measured against the dense model{data}, with {weights} weights."
        if scores.weights != quantization_scheme_of(saved):
            caption += " Those are not the weights in this folder."
        lines += ["", SCORES_HEADING, "", caption, "", *_table(format_scores(scores))]
    return "\n".join(lines) + "\n"


def _quantization_facts(model: nn.Module) -> dict[str, str]:
    """Return the card's rows about which weights are quantized, and how."""
    if not (weights := quantization_scheme_of(model)):
        return {"weights": "not quantized"}
    layers = [(layer, point.scheme) for point in find_hook_points(model) for layer in point.layers]
    quantized = sum(layer.weights for layer, scheme in layers if scheme)
    fraction = quantized / sum(layer.weights for layer, _ in layers)
    spared = dict.fromkeys(layer.name.rpartition(".")[2] for layer, scheme in layers if not scheme)
    heads = [scheme.name for layer, scheme in layers if scheme and layer.role == "head"]
    return {
        "weights": f"{weights}, for the CPU",
        "fraction of the linear weights that is quantized": f"{fraction:.1%}",
        "not quantized": _code_span(name_some(spared, 8)) if spared else "",
        "output head": heads[0] if heads else "",
    }


def _stored_scores(model: nn.Module, plan: Plan) -> Evaluation | None:
    """Return the scores that the plan's run has stored, if they apply to this model and plan.

    A run's stored scores are those of its default plan, on the weights that were calibrated.
    """
    hook_points = find_hook_points(model)
    if plan.run is None or has_other_weights(hook_points, plan.fingerprint):
        return None
    try:
        default = make_plan(plan.run, [layer for point in hook_points for layer in point.layers])
    except InputError:
        # The run has no default plan, since all of its layers stay dense by default.
        return None
    return stored_evaluation(plan.run) if replace(plan, include=(), exclude=()) == default else None


def _public_name(data: str) -> str:
    """Name only the bundled text and datasets on the Hub, since a file's name may be private."""
    return _code_span(data) if _PUBLIC_DATA.fullmatch(data) else "own files"


def _table(rows: dict[str, Any]) -> list[str]:
    """Return the lines of a Markdown table of two columns, without the rows that have no value."""
    return ["| | |", "|---|---|", *(f"| {key} | {value} |" for key, value in rows.items() if value)]


def _code_span(text: str) -> str:
    """Return a user's text as a Markdown code span, so that none of it is taken for markup."""
    return "`" + re.sub(r"[`|\x00-\x1f]", " ", text) + "`"
