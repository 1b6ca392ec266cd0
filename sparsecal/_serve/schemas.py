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
        if len(json.dumps(schema)) > MAX_SCHEMA_BYTES:
            self._refuse(f"it is larger than {MAX_SCHEMA_BYTES >> 10} KiB")
        self.references = set(_references(schema))
        targets = map(self._resolve, self.references)
        if _depth(schema) + sum(map(_depth, targets)) > MAX_TOTAL_DEPTH:
            self._refuse(f"it and its definitions have over {MAX_TOTAL_DEPTH:,} levels in all")

    def validator(self) -> Any:
        """Compile the schema for `check_answer`, or raise an `InputError` if it is not valid."""
        try:
            return jsonschema_rs.validator_for(self.json, retriever=self._refuse_external)
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            self._refuse(one_line(error)[:300])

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


def _references(node: Any) -> Iterator[str]:
    if isinstance(node, dict) and isinstance(node.get("$ref"), str):
        yield node["$ref"]
    for child in _children(node):
        yield from _references(child)
