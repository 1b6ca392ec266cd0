"""Reads and writes MNN's thresholds.json and max_values.json.

MNN's collector appends an entry for every call of a layer, and writes the closing brace only at
exit. So its files may repeat keys, and may be cut off anywhere.
"""

import json
import math
import re
import reprlib
from collections import Counter
from collections.abc import Collection, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any, TypeVar

from sparsecal._errors import InputError, warn
from sparsecal._run import files
from sparsecal._run.layers import Layer, Role
from sparsecal._run.record import Record, Settings
from sparsecal._utils import name_some

__all__ = ["read", "renamed_for", "write"]

MAX_BYTES = 16_000_000  # a model of 200 layers writes 11 kB a call

_ROLES: dict[Role, str] = {
    "head": r"(^|\.)lm_head$|^(classifier|score|qa_outputs)$",
    "adapter": r"\.lora_",
    "router": r"\.(gate|moe_gate|router|shared_expert_gate)$",
    "expert": r"\.experts\.\d+\.",
}

# The beginning of an entry, up to any point. The group is as much of its number as there is.
_CUT_ENTRY = re.compile(r'\s*(?:"[^"]*(?:"\s*(?::\s*(?:([-+.\deE]+)\s*)?)?)?)?')
# MNN prints six significant digits. An exponent may still follow them between 1 and 10.
_ALL_SIX_DIGITS = re.compile(r"0\.0*[1-9]\d{5}|(?=[\d.]{7}$)\d{2,}\.\d+")


def _parse(text: str, path: Path) -> list[tuple[str, Any]]:
    try:
        entries = json.loads(text, object_pairs_hook=tuple, parse_int=float)
    except json.JSONDecodeError as error:
        line = text.split("\n")[error.lineno - 1][max(error.colno - 80, 0) :][:100].strip()
        problem = f"not valid JSON ({error.msg}), at {line!r}" if text else "the file is empty"
        raise InputError(f"{path}, line {error.lineno}: {problem}") from error
    except RecursionError:
        entries = None
    if not isinstance(entries, tuple):
        raise InputError(f"{path} is not a flat JSON object of layer names and numbers")
    if {"layers", "dense_prefix"} <= dict(entries).keys():
        raise InputError(
            f"{path} is a stored plan, and this needs a run. A plan's file is for sparsify, "
            "evaluate and the exports in Python, and Plan.from_dict reads its JSON"
        )
    for key, value in entries:
        if not isinstance(value, float) or not 0 <= value < math.inf:
            raise InputError(
                f"{path}: {key!r} must be a finite number, at least 0, not {reprlib.repr(value)}"
            )
    return list(entries)


def _digits(value: float) -> int:
    return len(Decimal(repr(value)).normalize().as_tuple().digits)


def _entries(path: Path) -> list[tuple[str, float]]:
    """Every whole entry, in the file's order."""
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is larger than the {MAX_BYTES:,} bytes of any list of layers")
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is neither a run's folder nor JSON in UTF-8") from error
    start = text.rfind(",") + 1 or text.find("{") + 1
    if not start or not (last := _CUT_ENTRY.fullmatch(text, start)):
        return _parse(text, path)

    entries = _parse(text[:start].removesuffix(",") + "}", path)
    is_by_mnn = max((_digits(value) for _, value in entries), default=0) == 6
    if last[1] and (text[-1].isspace() or (is_by_mnn and _ALL_SIX_DIGITS.fullmatch(last[1]))):
        entries, loss = _parse(text + "}", path), ""
    else:
        loss = f", and {last[0].strip()[:100]!r} is left out" if last[0].strip() else ""
    warn(f"{path} was cut off: layers may be missing. It has {len(entries)} whole entries{loss}")
    return entries


def _read_values(path: Path) -> dict[str, float]:
    named = [(module_name(key), key, value) for key, value in _entries(path)]
    if unknown := dict.fromkeys(key for name, key, _ in named if name is None):
        warn(f"{path}: these ops have no known module, and are left out: {name_some(unknown)}")
    counts = Counter(name for name, _, _ in named if name is not None)
    if repeated := [name for name, count in counts.items() if count > 1]:
        warn(f"{path} repeats keys, and the last value of each wins: {name_some(repeated)}")
    return {name: value for name, _, value in named if name is not None}


def _layer(name: str) -> Layer:
    roles = (role for role, pattern in _ROLES.items() if re.search(pattern, name))
    return Layer(name, next(roles, "linear"), 0, 0)


def read(path: Path) -> tuple[list[Record], Settings]:
    """A file of thresholds, and the max values beside it that are named alike."""
    if re.search(r"max_?val", path.name, re.IGNORECASE):
        raise InputError(f"{path} holds max values, by its name: give the file of thresholds")
    thresholds = _read_values(path)
    if not thresholds:
        raise InputError(f"{path} holds no threshold")
    beside = path.with_name(path.name.replace("thresholds", "max_values"))
    maxima = _read_values(beside) if beside != path and beside.is_file() else {}
    if odd := [name for name in thresholds if maxima.get(name, math.inf) < thresholds[name]]:
        warn(f"{beside} is of another run, and is left out: it is too low for {name_some(odd)}")
        maxima = {}
    records = [
        Record(_layer(name), stated_threshold=threshold, stated_max=maxima.get(name))
        for name, threshold in thresholds.items()
    ]
    return records, Settings(sparsity=None)


def write(
    folder: Path, thresholds: Mapping[str, float], max_values: Mapping[str, float]
) -> list[Path]:
    """Write both files under MNN's names, or the first alone if there are no max values."""
    ops = {name: op_names(name, thresholds) for name in (*thresholds, *max_values)}
    nameless = [name for name in thresholds if not ops[name]]
    if all(ops[name] in ([], [HEAD_OP]) for name in thresholds):
        raise InputError(
            f"MNN has no name for this run's layers ({name_some(thresholds) or 'it has none'}): "
            "its names are those of Llama-like decoders. Export as ONNX instead"
        )
    if nameless:
        warn(f"MNN has no name for these layers, which are left out: {name_some(nameless)}")
    by_file = {files.THRESHOLDS: thresholds, files.MAX_VALUES: max_values}
    for file, values in by_file.items():
        if values:
            by_op = {op: value for name, value in values.items() for op in ops[name]}
            files.write_json(folder / file, by_op)
        else:
            files.remove_files(folder, file)  # an older export's
    return [folder / file for file, values in by_file.items() if values]


# The names that MNN's llmexport.py gives to a decoder's linear layers, and the way back.
# They are set in its `unload_param`, after utils/model_mapper.py has renamed each family's modules
# to Llama's, and utils/transformers.py has split fused projections and banks of experts.

T = TypeVar("T")

HEAD_OP = "/lm/lm_head/Linear"

# What may stand between a model and its text decoder. A vision or speech tower has other names.
_DECODER = re.compile(
    r"((model|language_model|text_model|thinker|llm)\.)*(transformer\.(encoder\.)?)?"
)
_OUTSIDE_BLOCKS = {
    "lm_head": HEAD_OP,
    "output_layer": HEAD_OP,
    "per_layer_model_projection": "/per_layer_model_projection/Linear",
}
_ATTENTION = r"(?:self_attn|self_attention|attention|attn)"
_MLP = r"(?:mlp|feed_forward|ffn)"
# A name within a block, and the paths of its ops there. The first pattern that matches counts.
_IN_BLOCK = {
    rf"{_ATTENTION}\.(?:qkv_proj|W_pack|query_key_value)": [f"self_attn/{p}_proj" for p in "qkv"],
    rf"{_ATTENTION}\.(?:dense|out_proj)": ["self_attn/o_proj"],
    rf"(?:{_ATTENTION}|linear_attn|conv)\.(\w+)": [r"self_attn/\1"],
    rf"{_MLP}\.router": ["mlp/gate"],
    rf"{_MLP}\.shared_expert\.(\w+)": [r"mlp/shared_expert/\1"],
    rf"{_MLP}\.(\w+)": [r"mlp/\1"],
    r"router\.proj|moe_gate": ["moe_gate"],
    r"(per_layer_input_gate|per_layer_projection)": [r"\1"],
}
_EXPERT = re.compile(rf"(?:{_MLP}\.)?experts\.(\d+)\.(\w+)")
_BLOCK_OP = re.compile(r"/layers\.(\d+)/([\w/]+)/Linear")
_EXPERT_OP = re.compile(r"/expert/(\d+)_(\d+)/(\w+?)(?:_linear)?")


def op_names(name: str, names: Collection[str] = ()) -> list[str]:
    """MNN's ops for one of a model's `names`: none if it has none, three for a fused qkv_proj."""
    inner = _DECODER.sub("", name, count=1)
    if inner in _OUTSIDE_BLOCKS:
        return [_OUTSIDE_BLOCKS[inner]]
    if not (in_block := re.fullmatch(r"layers\.(\d+)\.(.+)", inner)):
        return []
    block, rest = in_block.groups()
    if expert := _EXPERT.fullmatch(rest):
        number, product = expert.groups()
        # MNN cuts a bank of experts into layers of its own, whose names end in _linear.
        fused = name.removesuffix(product) + "gate_up_proj"
        suffix = "_linear" if fused == name or fused in names else ""
        return [f"/expert/{block}_{number}/{product}{suffix}"]
    for pattern, paths in _IN_BLOCK.items():
        if found := re.fullmatch(pattern, rest):
            return [f"/layers.{block}/{found.expand(path)}/Linear" for path in paths]
    return []


def module_name(key: str) -> str | None:
    """Llama's name for an op, or None for an unknown one. A key that is no op stays as it is."""
    if found := _BLOCK_OP.fullmatch(key):
        return f"model.layers.{found[1]}.{found[2].replace('/', '.')}"
    if found := _EXPERT_OP.fullmatch(key):
        return f"model.layers.{found[1]}.mlp.experts.{found[2]}.{found[3]}"
    if key.startswith("/"):
        return next((name for name, op in _OUTSIDE_BLOCKS.items() if op == key), None)
    return key


def renamed_for(names: Collection[str], values: Mapping[str, T]) -> dict[str, T]:
    """Values from MNN's files, under the `names` that a model has for the same ops."""
    renamed = dict(values)
    for name in names:
        if name in values:
            continue
        parts = [str(module_name(op)) for op in op_names(name)]
        if name.endswith(".gate_up_proj") and parts and parts[0] not in renamed:
            # Under transformers 4, an expert had these as two layers.
            parts = [parts[0].replace("gate_up_", half) for half in ("gate_", "up_")]
        if not all(part in renamed and part not in names for part in parts):
            continue
        if len({renamed[part] for part in parts}) > 1:
            raise InputError(f"{name} is one layer, but the values of {name_some(parts)} differ")
        for part in parts:
            renamed[name] = renamed.pop(part)
    return renamed
