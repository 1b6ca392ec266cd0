"""Reads and writes MNN's thresholds.json and max_values.json, and translates MNN's op names.

MNN's collector appends an entry at every call of a layer, and writes the closing brace only when it
exits. So its files may repeat keys, and may be cut off at any byte.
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
from sparsecal._run.record import Record
from sparsecal._utils import name_some

# A larger file is refused. For a model of 200 layers, the collector writes 11 kB per forward call.
MAX_BYTES = 16_000_000

# The files hold only names, so a layer's role is guessed from its name. The first match counts.
_ROLE_PATTERNS: dict[Role, str] = {
    "head": r"(^|\.)lm_head$|^(classifier|score|qa_outputs)$",
    "adapter": r"\.lora_",
    "router": r"\.(gate|moe_gate|router|shared_expert_gate)$",
    "expert": r"\.experts\.\d+\.",
}

# This matches an entry that is cut off at any point. Its group is what remains of the number.
_CUT_ENTRY = re.compile(r'\s*(?:"[^"]*(?:"\s*(?::\s*(?:([-+.\deE]+)\s*)?)?)?)?')
# MNN prints six significant digits, so a number that has all six is complete. Numbers between 1 and
# 10 are the exception, and do not match, because an exponent may have followed them.
_ALL_SIX_DIGITS = re.compile(r"0\.0*[1-9]\d{5}|(?=[\d.]{7}$)\d{2,}\.\d+")


def _parse(text: str, path: Path) -> list[tuple[str, Any]]:
    """Parse a complete JSON object of numbers into (key, value) pairs, keeping repeated keys."""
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


def _significant_digits(value: float) -> int:
    return len(Decimal(repr(value)).normalize().as_tuple().digits)


def _read_entries(path: Path) -> list[tuple[str, float]]:
    """Read every complete entry in the file's order. A file that is cut off causes a warning."""
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is too large for a list of thresholds: over {MAX_BYTES:,} bytes")
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is neither a run's folder nor JSON in UTF-8") from error
    # The last entry starts after the last comma, or after the opening brace if there is no comma.
    start = text.rfind(",") + 1 or text.find("{") + 1
    if not start or not (cut_entry := _CUT_ENTRY.fullmatch(text, start)):
        return _parse(text, path)

    entries = _parse(text[:start].removesuffix(",") + "}", path)
    fragment, number, loss = cut_entry[0].strip(), cut_entry[1], ""
    is_by_mnn = max((_significant_digits(value) for _, value in entries), default=0) == 6
    # The last number is kept only if it cannot have lost any digits.
    if number and (text[-1].isspace() or (is_by_mnn and _ALL_SIX_DIGITS.fullmatch(number))):
        entries = _parse(text + "}", path)
    elif fragment:
        loss = f", and {fragment[:100]!r} is left out"
    warn(f"{path} was cut off: layers may be missing. It has {len(entries)} whole entries{loss}")
    return entries


def _read_values(path: Path) -> dict[str, float]:
    """Read a file as {module name: value}. Of a repeated key, the last value counts."""
    entries = [(_module_name(key), key, value) for key, value in _read_entries(path)]
    if unknown := dict.fromkeys(key for name, key, _ in entries if name is None):
        warn(f"{path}: these ops have no known module, and are left out: {name_some(unknown)}")
    counts = Counter(name for name, _, _ in entries if name is not None)
    if repeated := [name for name, count in counts.items() if count > 1]:
        warn(f"{path} repeats keys, and the last value of each wins: {name_some(repeated)}")
    return {name: value for name, _, value in entries if name is not None}


def _layer_named(name: str) -> Layer:
    roles = (role for role, pattern in _ROLE_PATTERNS.items() if re.search(pattern, name))
    return Layer(name, next(roles, "linear"), 0, 0)


def read(path: Path) -> tuple[Record, ...]:
    """Read a file of thresholds, and the matching file of max values if there is one.

    Args:
        path: A flat JSON file of thresholds, keyed by MNN's op names or by module names. The max
            values are in the file whose name has "max_values" in place of "thresholds".

    Returns:
        A record for each layer, with stated values and no histogram.
    """
    if re.search(r"max_?val", path.name, re.IGNORECASE):
        raise InputError(f"{path} holds max values, by its name: give the file of thresholds")
    thresholds = _read_values(path)
    if not thresholds:
        raise InputError(f"{path} holds no threshold")
    max_path = path.with_name(path.name.replace("thresholds", "max_values"))
    maxima = _read_values(max_path) if max_path != path and max_path.is_file() else {}
    if low := [name for name in thresholds if maxima.get(name, math.inf) < thresholds[name]]:
        warn(f"{max_path} is of another run, and is left out: it is too low for {name_some(low)}")
        maxima = {}
    return tuple(
        Record(_layer_named(name), stated_threshold=threshold, stated_max=maxima.get(name))
        for name, threshold in thresholds.items()
    )


def write(
    folder: Path, thresholds: Mapping[str, float], max_values: Mapping[str, float]
) -> list[Path]:
    """Write thresholds.json and max_values.json, keyed by MNN's op names.

    A layer that MNN has no name for is left out, with a warning.

    Args:
        folder: Where to write.
        thresholds: {layer name: threshold}.
        max_values: {layer name: max value}. If it is empty, max_values.json is not written.

    Returns:
        The paths of the files that were written.

    Raises:
        InputError: If MNN has a name for no layer other than the output head.
    """
    ops = {name: op_names(name, thresholds) for name in (*thresholds, *max_values)}
    nameless = [name for name in thresholds if not ops[name]]
    if all(ops[name] in ([], [_HEAD_OP]) for name in thresholds):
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
            # A file of an earlier export would not match the new thresholds.
            files.remove_files(folder, file)
    return [folder / file for file, values in by_file.items() if values]


# The rest of this file translates between module names and the names that MNN's llmexport.py gives
# to a decoder's linear layers. That script sets the names in `unload_param`. Before that, its
# utils/model_mapper.py renames each family's modules to Llama's, and its utils/transformers.py
# splits fused projections and fused experts.

T = TypeVar("T")

_HEAD_OP = "/lm/lm_head/Linear"

# This matches the path from a model to its text decoder. A vision or speech tower does not match.
_DECODER_PREFIX = re.compile(
    r"((model|language_model|text_model|thinker|llm)\.)*(transformer\.(encoder\.)?)?"
)
_OUTSIDE_BLOCKS = {
    "lm_head": _HEAD_OP,
    "output_layer": _HEAD_OP,
    "per_layer_model_projection": "/per_layer_model_projection/Linear",
}
_ATTENTION = r"(?:self_attn|self_attention|attention|attn)"
_MLP = r"(?:mlp|feed_forward|ffn)"
# This maps a module's name within a block to its ops' paths there. The first match counts.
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
    """Translate a module's name to the names of its ops in MNN.

    Args:
        name: The name of a linear layer.
        names: The names of all the model's layers. They show whether its experts are fused.

    Returns:
        One name for most layers, three for a fused qkv_proj, and none if MNN has no such op.
    """
    in_decoder = _DECODER_PREFIX.sub("", name, count=1)
    if in_decoder in _OUTSIDE_BLOCKS:
        return [_OUTSIDE_BLOCKS[in_decoder]]
    if not (match := re.fullmatch(r"layers\.(\d+)\.(.+)", in_decoder)):
        return []
    block, in_block = match.groups()
    if match := _EXPERT.fullmatch(in_block):
        expert, projection = match.groups()
        # MNN splits fused experts into separate layers, whose names end in _linear.
        fused = name.removesuffix(projection) + "gate_up_proj"
        suffix = "_linear" if fused == name or fused in names else ""
        return [f"/expert/{block}_{expert}/{projection}{suffix}"]
    for pattern, paths in _IN_BLOCK.items():
        if match := re.fullmatch(pattern, in_block):
            return [f"/layers.{block}/{match.expand(path)}/Linear" for path in paths]
    return []


def _module_name(key: str) -> str | None:
    """Translate an op's name to the module's name in a Llama model, or to None if it is unknown.

    A key that does not start with a slash is already a module's name, and stays as it is.
    """
    if match := _BLOCK_OP.fullmatch(key):
        return f"model.layers.{match[1]}.{match[2].replace('/', '.')}"
    if match := _EXPERT_OP.fullmatch(key):
        return f"model.layers.{match[1]}.mlp.experts.{match[2]}.{match[3]}"
    if key.startswith("/"):
        return next((name for name, op in _OUTSIDE_BLOCKS.items() if op == key), None)
    return key


def renamed_for(names: Collection[str], values: Mapping[str, T]) -> dict[str, T]:
    """Rename values that were read from MNN's files, from Llama's module names to a model's own.

    Args:
        names: The names of the model's layers.
        values: The values, under the names that `read` gave them.

    Returns:
        The same values. The ops that are one fused layer in the model become one entry. A value
        that belongs to none of the model's layers keeps its name.

    Raises:
        InputError: If the ops of one fused layer have different values.
    """
    renamed = dict(values)
    for name in names:
        if name in values:
            continue
        parts = [str(_module_name(op)) for op in op_names(name)]
        if name.endswith(".gate_up_proj") and parts and parts[0] not in renamed:
            # Under transformers 4, an expert had its gate and up projections as two layers.
            parts = [parts[0].replace("gate_up_", half) for half in ("gate_", "up_")]
        if not all(part in renamed and part not in names for part in parts):
            continue
        if len({renamed[part] for part in parts}) > 1:
            raise InputError(f"{name} is one layer, but the values of {name_some(parts)} differ")
        for part in parts:
            renamed[name] = renamed.pop(part)
    return renamed
