"""The model card of an exported folder."""

import re
from pathlib import PurePath, PureWindowsPath

from sparsecal._run.manifest import Origin
from sparsecal._run.plan import Plan, mean_sparsity
from sparsecal._run.scores import stored_evaluation

_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
_FIGURES = {
    "sparsity": ("sparsity", ".3f"),
    "bits_read": ("bits read for each weight", ".2f"),
    "kl": ("KL to the dense model", ".4f"),
    "top1_agreement": ("top-1 agreement", ".1%"),
    "perplexity": ("perplexity", ".2f"),
    "dense_perplexity": ("perplexity of the dense model", ".2f"),
    "output_error": ("output error", ".4f"),
    "tokens": ("tokens scored", ","),
}
_USE = """
It needs the sparsecal package, which skips the weights of inputs near zero while decoding.

```python
import sparsecal

model = sparsecal.load_model(folder)
```

`AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)` gives the same model. The
only code in this folder, `configuration_sparsecal.py`, imports sparsecal.
"""


def origin_of(plan: Plan, model_name: str, is_local: bool, scores_hold: bool) -> Origin:
    """What may be said in public about a plan: no local path, and no score of something else."""
    is_hub_id = not is_local and _HUB_ID.fullmatch(model_name)
    name = model_name if is_hub_id else PureWindowsPath(PurePath(model_name)).name
    if plan.run is None:
        return Origin(name or None)
    evaluation = stored_evaluation(plan.run) if scores_hold else None
    public = (*_FIGURES, "data", "weights")
    scores = {key: getattr(evaluation, key) for key in public} if evaluation else None
    settings = plan.run.settings
    return Origin(name or None, settings.method, settings.data or None, scores)


def _code(text: str) -> str:
    """A user's text as a Markdown code span, in which nothing is markup."""
    return "`" + re.sub(r"[`|\x00-\x1f]", " ", text) + "`"


def card(plan: Plan, origin: Origin, weights: str | None) -> str:
    sparsity = mean_sparsity(plan)
    facts = {
        "made from": origin.model and _code(origin.model),
        "sparsity in calibration": sparsity is not None and f"{sparsity:.3f}",
        "method": origin.method,
        "calibration data": origin.data and _code(origin.data),
        "masked layers": len(plan.rules),
        "dense tokens at the start of a sequence": str(plan.dense_prefix),
        "inputs clipped": "yes" if plan.clip else "no",
        "weights": f"{weights}, for the CPU" if weights else "the checkpoint's own",
    }
    lines = ["---", "library_name: transformers", "tags: [sparsecal, activation-sparsity]", "---"]
    lines += ["", "# An activation-sparse model", _USE, "| | |", "|---|---|"]
    lines += [f"| {label} | {value} |" for label, value in facts.items() if value]
    if scores := origin.scores:
        text = f" on {_code(scores['data'])}" if scores.get("data") else ""
        rounding = f", with {scores.get('weights') or 'the original'} weights"
        if scores.get("weights") != weights:
            rounding += ". Those are not the weights in this folder"
        lines += ["", "## Scores", "", f"Measured against the dense model{text}{rounding}.", ""]
        lines += ["| | |", "|---|---|"]
        lines += [
            f"| {label} | {scores[key]:{style}} |"
            for key, (label, style) in _FIGURES.items()
            if scores.get(key)
        ]
    return "\n".join(lines) + "\n"
