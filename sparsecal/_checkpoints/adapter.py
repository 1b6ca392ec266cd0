"""A PEFT adapter's folder, such as a LoRA's, as the model that it makes of its base."""

import copy
import json
import warnings
from pathlib import Path
from typing import Any

from sparsecal._checkpoints.placement import first_line
from sparsecal._errors import InputError, require
from sparsecal._transformers.auto import find_file
from sparsecal._transformers.models import forget_tie


def base_of(name: str) -> str | None:
    """The checkpoint that the adapter goes on, or None if this is no adapter."""
    if not (path := find_file(name, "adapter_config.json")):
        return None
    require("peft", "peft")
    if Path(name, "config.json").is_file() and any(Path(name).glob("model*.safetensors")):
        return name  # the base lies in the same folder
    try:
        base = json.loads(Path(path).read_text("utf-8"))["base_model_name_or_path"]
    except (ValueError, KeyError, TypeError, RecursionError):
        base = None
    if not base or not isinstance(base, str):
        raise InputError(f"{path} must name the adapter's base in base_model_name_or_path")
    return base


def merge(model: Any, name: str) -> Any:
    """The base `model` with the adapter added into its weights."""
    peft = require("peft", "peft")
    try:
        if peft.PeftConfig.from_pretrained(name).is_prompt_learning:
            raise ValueError("it learns a prompt, and changes no weight")
        _fit_vocabulary(model, peft.load_peft_weights(name, device="cpu"))
        with warnings.catch_warnings(action="ignore"):
            # PEFT only warns of this, and would merge an adapter that does nothing.
            warnings.filterwarnings("error", "Found missing adapter keys")
            head, table = model.get_output_embeddings(), model.get_input_embeddings()
            is_tied = head is not None and head.weight is table.weight
            tuned = peft.PeftModel.from_pretrained(model, name)
            return _merge_apart(tuned, head) if is_tied else tuned.merge_and_unload()
    except Exception as error:  # PEFT, the Hub client, safetensors: each has its own
        raise InputError(f"cannot merge the adapter {name}: {first_line(error)[:300]}") from error


def _merge_apart(tuned: Any, head: Any) -> Any:
    """Merge so that an adapter on a tied head or embedding changes only the one that it is on."""
    head.weight = copy.deepcopy(head.weight)
    model = tuned.merge_and_unload()
    head, table = model.get_output_embeddings(), model.get_input_embeddings()
    is_same = head.weight.equal(table.weight)
    if is_same:
        head.weight = table.weight
    for config in (model.config, model.config.get_text_config()):
        config.tie_word_embeddings = is_same
    if not is_same:
        forget_tie(model, head)
    return model


def _fit_vocabulary(model: Any, weights: dict[str, Any]) -> None:
    """An adapter that was trained with added tokens brings a larger embedding."""
    table = model.get_input_embeddings()
    path = next(path for path, module in model.named_modules() if module is table)
    for key, weight in weights.items():
        is_table = key.endswith((f"{path}.weight", f"{path}.base_layer.weight"))
        if is_table and len(weight) != table.num_embeddings:
            model.resize_token_embeddings(len(weight), mean_resizing=False)
