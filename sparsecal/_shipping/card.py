"""The model card of an exported folder."""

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
from sparsecal._hf.quantization.quantize_model import packed_weights
from sparsecal._hf.serialization.saved_config import SCORES_HEADING, TITLE, TUNED_ROW
from sparsecal._model.fingerprint import has_other_weights
from sparsecal._model.hook_points import find_hook_points
from sparsecal._run.evaluation import Evaluation, formatted, stored_evaluation
from sparsecal._run.plan import Plan, make_plan, mean_sparsity
from sparsecal._utils import name_some

_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
_PUBLIC_DATA = re.compile(
    rf"(bundled \w+ text(, )?)+|{_HUB_ID.pattern}( \([^()]*\))?(, replies only)?"
)
_TUNED = {True: "yes", False: "no", None: "not known"}
_USE = """
It needs the sparsecal package, which skips the weights of inputs near zero while decoding.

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
    """Where it came from, unless that is a folder of this machine."""
    source = model.name_or_path
    # Unlike Path.exists, os.path.exists never raises.
    return source if _HUB_ID.fullmatch(source) and not os.path.exists(source) else None  # noqa: PTH110


def card(original: Any, origin: Origin, saved: nn.Module, plan: Plan, has_engine: bool) -> str:
    """What may be said in public: no local path, and no score of something else."""
    source, sparsity = original.name_or_path, mean_sparsity(plan)
    metadata = origin.card_metadata()
    if hub_id(original):
        metadata["base_model"] = source
    else:
        source = PureWindowsPath(PurePath(source)).name
    settings = plan.run and plan.run.settings
    facts = {
        "made from": source and _code(source),
        TUNED_ROW: source and _TUNED[origin.differs_from(original)],
        "sparsity of the masked layers, in calibration": sparsity is not None and f"{sparsity:.3f}",
        "method": settings and settings.method,
        "calibration data": settings and settings.data and _public_name(settings.data),
        "masked layers": len(plan.rules),
        "dense tokens at the start of a sequence": str(plan.dense_prefix),
        "inputs clipped": "yes" if plan.clip else "no",
        **_quantization(saved),
        "one sequence decodes": expected_decoding(saved, plan, packed_weights(saved)),
    }
    serve = (
        "sparsecal serve FOLDER" if has_engine else "transformers serve FOLDER --trust-remote-code"
    )
    tags = ["sparsecal", "activation-sparsity"]
    head = ModelCardData(library_name="transformers", tags=tags, **metadata).to_yaml()
    lines = ["---", head, "---", "", TITLE, _USE.format(serve=serve), *_table(facts)]
    if scores := _scores_that_hold(original, plan):
        text = f" on {_public_name(scores.data)}" if scores.data else ""
        quantization = f", with {scores.weights or 'the original'} weights"
        if scores.weights != packed_weights(saved):
            quantization += ". Those are not the weights in this folder"
        lines += [
            "",
            SCORES_HEADING,
            "",
            f"Measured against the dense model{text}{quantization}.",
            "",
        ]
        lines += _table(formatted(scores))
    return "\n".join(lines) + "\n"


def _quantization(model: nn.Module) -> dict[str, str]:
    if not (weights := packed_weights(model)):
        return {"weights": "not rounded"}
    layers = [
        (layer, hook_point.scheme)
        for hook_point in find_hook_points(model)
        for layer in hook_point.layers
    ]
    rounded = sum(layer.weights for layer, scheme in layers if scheme)
    share = rounded / sum(layer.weights for layer, _ in layers)
    left = dict.fromkeys(layer.name.rpartition(".")[2] for layer, scheme in layers if not scheme)
    heads = [scheme.name for layer, scheme in layers if scheme and layer.role == "head"]
    return {
        "weights": f"{weights}, for the CPU",
        "share of the linear weights that is rounded": f"{share:.1%}",
        "not rounded": _code(name_some(left, 8)) if left else "",
        "output head": heads[0] if heads else "",
    }


def _scores_that_hold(model: nn.Module, plan: Plan) -> Evaluation | None:
    """A run's stored scores are those of its default plan, on the weights that it came from."""
    hook_points = find_hook_points(model)
    if plan.run is None or has_other_weights(hook_points, plan.fingerprint):
        return None
    try:
        default = make_plan(
            plan.run, [layer for hook_point in hook_points for layer in hook_point.layers]
        )
    except InputError:  # it has only layers that stay dense by default
        return None
    return stored_evaluation(plan.run) if replace(plan, include=(), exclude=()) == default else None


def _public_name(data: str) -> str:
    """Name only the bundled text and datasets on the Hub, since a file's name may be private."""
    return _code(data) if _PUBLIC_DATA.fullmatch(data) else "own files"


def _table(rows: dict[str, Any]) -> list[str]:
    return ["| | |", "|---|---|", *(f"| {key} | {value} |" for key, value in rows.items() if value)]


def _code(text: str) -> str:
    """A user's text as a Markdown code span, in which nothing is markup."""
    return "`" + re.sub(r"[`|\x00-\x1f]", " ", text) + "`"
