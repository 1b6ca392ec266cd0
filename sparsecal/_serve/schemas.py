"""Limits the JSON schemas that clients send, and checks answers against them."""

import json
from collections.abc import Iterator
from typing import Any, NoReturn
from urllib.parse import unquote

import jsonschema_rs

from sparsecal._errors import InputError
from sparsecal._utils import one_line

MAX_SCHEMA_BYTES = 1 << 18
# llguidance follows references by recursion, and a stack overflow would kill the process. No chain
# of references can be deeper than the depths of all its possible targets together.
MAX_TOTAL_DEPTH = 1024
_JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean"}


class Schema:
    """A JSON schema that is safe to compile.

    Attributes:
        json: The schema.
        references: The targets of all its `$ref`s.
    """

    def __init__(self, schema: dict[str, Any], owner: str) -> None:
        """Check a schema against the limits.

        Args:
            schema: The schema.
            owner: What an error calls it, such as "response_format".

        Raises:
            InputError: If it is too large or too deep, or refers to anything outside itself.
        """
        self.json, self._owner = schema, owner
        if len(text := json.dumps(schema)) > MAX_SCHEMA_BYTES:
            self._refuse(f"it is larger than {MAX_SCHEMA_BYTES >> 10} KiB")
        # These keywords change what a reference points to, so its depth could not be known.
        rebasing = ["$id", "$dynamicRef", "$recursiveRef", *(["id"] if "draft-04" in text else [])]
        for keyword in rebasing:
            if any(any(_strings_under(keyword, child)) for child in schema.values()):
                self._refuse(f"it has {keyword} below its root")
        self.references = set(_strings_under("$ref", schema))
        targets = map(self._resolve, self.references)
        if _depth(schema) + sum(map(_depth, targets)) > MAX_TOTAL_DEPTH:
            self._refuse(f"it and its definitions have over {MAX_TOTAL_DEPTH:,} levels in all")

    def validator(self) -> Any:
        """Compile the schema for `check_answer`, or raise an `InputError` if it is not valid."""
        try:
            return jsonschema_rs.validator_for(self.json, retriever=self._refuse_external)
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            self._refuse(one_line(error)[:300])

    def flattened(self) -> dict[str, Any]:
        """Return the schema with the type of each property stated in place.

        Formats that write every argument as text need those types, to write and to read a value.
        """
        root, properties = self._inlined(self.json), {}
        for key, stated in dict(root.get("properties") or {}).items():
            properties[key] = node = self._inlined(stated)
            if "anyOf" in node:
                node["anyOf"] = list(map(self._inlined, node["anyOf"]))
        return root | {"properties": properties} if "properties" in root else root

    def _inlined(self, node: Any) -> dict[str, Any]:
        """Return a copy of a node with its own `$ref` followed, and the type of any enum added."""
        node = dict(node) if isinstance(node, dict) else {}
        if "$ref" in node and isinstance(target := self._resolve(node.pop("$ref")), dict):
            node = target | node
        values = node.get("enum", [node["const"]] if "const" in node else [])
        types = {_JSON_TYPES.get(type(value)) for value in values}
        return {"type": types.pop()} | node if len(types) == 1 and None not in types else node

    def _resolve(self, reference: str) -> Any:
        """Return the part of the schema that a `$ref` points to."""
        start, *keys = unquote(reference).split("/")
        if start != "#":
            self._refuse_external(reference)
        node: Any = self.json
        try:
            for key in keys:
                name = key.replace("~1", "/").replace("~0", "~")
                node = node[int(name) if isinstance(node, list) else name]
        except (LookupError, TypeError, ValueError):
            self._refuse(f"{reference[:100]} is not in it")
        return node

    def _refuse_external(self, reference: str) -> NoReturn:
        self._refuse(f"a reference must be a path such as #/$defs/name, not {reference[:100]}")

    def _refuse(self, reason: str) -> NoReturn:
        raise InputError(f"{self._owner} has a schema that cannot be followed: {reason}")


def check_answer(validator: Any, text: str, owner: str) -> None:
    """Raise an `InputError` unless a text is JSON that fits a validator's schema."""
    try:
        validator.validate(json.loads(text))
    except (ValueError, RecursionError) as error:
        reason = str(error).partition("\n")[0][:300]
        raise InputError(f"the answer does not fit the schema of {owner}: {reason}") from error


def _children(node: Any) -> Any:
    if isinstance(node, dict):
        return node.values()
    return node if isinstance(node, list) else ()


def _depth(node: Any) -> int:
    """Return how many objects and arrays are nested in a node. A request's parser limits this."""
    return 1 + max(map(_depth, _children(node)), default=0) if isinstance(node, dict | list) else 0


def _strings_under(keyword: str, node: Any) -> Iterator[str]:
    """Yield each text that is the value of a keyword, at any depth."""
    if isinstance(node, dict) and isinstance(node.get(keyword), str):
        yield node[keyword]
    for child in _children(node):
        yield from _strings_under(keyword, child)
