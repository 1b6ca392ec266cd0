"""Brings the values in a record to one form: messages, tools, logged calls and token ids."""

import ast
import json
import re
import warnings
from collections.abc import Mapping
from itertools import compress
from typing import Any

from sparsecal._data.columns import ENVELOPES, REPLY_MASKS
from sparsecal._data.documents import Findings, Message, TokenizedExample
from sparsecal._errors import InputError
from sparsecal._utils import IGNORED_LABEL

_ROLE_NAMES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "ai"),
    "tool": ("tool", "observation", "function", "function_response", "ipython"),
    "function_call": ("function_call", "tool_call"),  # LLaMA-Factory: the content is the call
}
_ROLES = {name: role for role, names in _ROLE_NAMES.items() for name in names}
_ITEMS = ("function_call", "function_call_output", "reasoning")  # of the Responses API
_REWRITTEN = ("from", "value", "type", "function_call", "tool_calls", "refusal")
_STRUCTURE = re.compile(r"\s*[\[{]")


def decoded(value: Any) -> Any:
    """The list or object that a string spells, as a table's cell holds one; else the value."""
    if not isinstance(value, str) or not _STRUCTURE.match(value):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings(action="ignore"):  # about escapes in what is just prose
            return ast.literal_eval(value)  # pandas writes a cell as Python prints it
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return value


def as_messages(value: Any) -> list[Any] | None:
    """The value as a list of messages in any spelling, or None if it is something else."""
    items = decoded(value)
    items = [decoded(item) for item in items] if isinstance(items, list) else [items]
    if not items or not all(isinstance(item, dict) for item in items):
        return None
    # A reply may well be JSON, and may even have a "role" or a "type" in it.
    roles = [_role(item) for item in items if _role(item) or item.get("type") not in _ITEMS]
    if isinstance(value, str):
        has_content = any(key in items[0] for key in ("content", "value", "type"))
        return items if has_content and all(role in _ROLE_NAMES for role in roles) else None
    has_turn = len(roles) < len(items) or any(roles)
    return items if has_turn and all(_role(i) or "type" in i for i in items) else None


def read_messages(items: list[Any], findings: Findings) -> list[Message]:
    """Standard messages from those of a chat, or from the items of the Responses API."""
    messages: list[Message] = []
    for item in items:
        kind = item.get("type")
        if _role(item):
            messages.append(_message(item, findings))
        elif kind == "function_call":
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            messages[-1].setdefault("tool_calls", []).append(_call(item))
        elif kind == "function_call_output":
            result = {"tool_call_id": item.get("call_id"), "content": item.get("output") or ""}
            messages.append(_message({"role": "tool"} | result, findings))
        else:
            findings.leave_out(kind)
    return messages


def read_tools(value: Any, findings: Findings) -> list[dict[str, Any]]:
    """Each function's schema as {"type": "function", "function": schema}."""
    value, tools = decoded(value), []
    for tool in map(decoded, value if isinstance(value, list) else [value]):
        if not isinstance(tool, dict):
            findings.leave_out("tools that are no JSON schema")
        elif isinstance(tool.get("function"), dict):
            tools.append({"type": "function", "function": tool["function"]})
        elif tool.get("type", "function") == "function":
            schema = {key: part for key, part in tool.items() if key != "type"}
            tools.append({"type": "function", "function": schema})
        else:  # one that the API's provider runs, such as web_search
            findings.leave_out(tool["type"])
    return tools


def template_options(value: Any) -> dict[str, Any]:
    """`chat_template_kwargs`. A table gives a null for a name that only other rows have."""
    options = decoded(value or {})
    if not isinstance(options, dict) or not all(isinstance(name, str) for name in options):
        raise InputError(f"chat_template_kwargs must be a JSON object, not {value!r:.60}")
    return {name: each for name, each in options.items() if each is not None}


def clean(text: str) -> str:
    """The text with Unix line ends."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError("not valid JSON text: it holds half of a \\u surrogate pair") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _role(item: dict[str, Any]) -> str | None:
    name = item.get("role") or item.get("from")
    return _ROLES.get(name.strip().casefold(), name) if isinstance(name, str) else None


def _message(item: dict[str, Any], findings: Findings) -> Message:
    role = _role(item)
    contents = (item.get(key) for key in ("content", "value", "refusal"))
    content = next((each for each in contents if each is not None), None)
    calls = item.get("tool_calls") or item.get("function_call")
    if role == "function_call":
        role, content, calls = "assistant", "", content
    if content is None and (calls or (role == "assistant" and "content" in item)):
        content = ""
    if content is None:
        raise InputError(f"a message needs a 'role' and a 'content', but found {item!r:.60}")
    # Other keys, such as `name` and `reasoning_content`, are for the template to use or not.
    message = {k: v for k, v in item.items() if v is not None and k not in _REWRITTEN}
    message |= {"role": role, "content": clean(_content(content, role, findings))}
    if calls := decoded(calls):
        message["tool_calls"] = [_call(c) for c in (calls if isinstance(calls, list) else [calls])]
    return message


def _content(content: Any, role: str | None, findings: Findings) -> str:
    if isinstance(content, str):
        return content
    parts = content if isinstance(content, list) else [content]
    is_typed = all(isinstance(part, dict) and "type" in part for part in parts)
    if role == "tool" and not is_typed:  # a tool may return any value
        return json.dumps(content, ensure_ascii=False, default=str)
    texts = []
    for part in parts:
        if isinstance(part, dict):
            is_text = part.get("type") == "text"
            keys = ("text", "refusal", *(("value", "content") if is_text else ()))
            text = next((part[key] for key in keys if isinstance(part.get(key), str)), None)
            if text is None and "type" in part:
                findings.leave_out(part["type"])
                continue
            part = text
        if not isinstance(part, str):
            raise InputError(f"the 'content' of a message is not text: {content!r:.60}")
        texts.append(part)
    return "".join(texts)


def _call(call: Any) -> dict[str, Any]:
    call = decoded(call)
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InputError(f"a tool call needs a 'name', but found {call!r:.60}")
    # APIs send the arguments as a string of JSON, and templates expect the object.
    arguments = decoded(function.get("arguments") or {})
    identity = call.get("call_id") or call.get("id")
    return ({"id": identity} if identity else {}) | {
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }


# Fields that show an object to be a call to an API, and the type of each.
_SIGNS = {"messages": list, "choices": list, "status_code": int}
_SIGNS |= {"body": dict, "error": dict, "message": dict}


def flattened(record: dict[str, Any], depth: int = 3) -> dict[str, Any]:
    """A logged call as one record: the request's fields, and those that only the response has."""
    for name in ENVELOPES if depth else ():
        if name in record and _is_envelope(name, record[name]):
            outer = {key: v for key, v in record.items() if key != name and is_filled(v)}
            record = flattened(decoded(record[name]), depth - 1) | outer
    return record


def is_filled(value: Any) -> bool:
    return value is not None and value != "" and value != []


def _is_envelope(name: str, value: Any) -> bool:
    """Whether this object wraps an API call. A model's answer may be a JSON object too."""
    inner = decoded(value)
    if not isinstance(inner, dict) or "role" in inner or "from" in inner:
        return False
    if name.startswith(("request", "body")) or (name == "response" and inner is value):
        return True
    is_response = inner.get("object") == "response"
    return is_response or any(isinstance(inner.get(key), kind) for key, kind in _SIGNS.items())


def read_tokens(value: Any, row: Mapping[str, Any], where: str) -> TokenizedExample | str:
    """The ids without their padding, and which of them the row marks as replies."""
    ids = _integers(value)
    if ids is None:
        raise InputError(f"token ids must be a list of whole numbers, not {value!r:.60}")
    is_real = _integers(row.get("attention_mask", [1] * len(ids)))
    if is_real is None or len(is_real) != len(ids):
        raise InputError("'attention_mask' must hold a 0 or a 1 for each token")
    is_reply = None
    for name in REPLY_MASKS:
        # A classifier's `labels` has another length, and marks nothing.
        if (marks := _integers(row.get(name))) and len(marks) == len(ids):
            off = IGNORED_LABEL if name == "labels" else 0
            is_reply = [mark != off for mark in compress(marks, is_real)]
            break
    ids = list(compress(ids, is_real))
    return TokenizedExample(where, ids, is_reply) if ids else ""


def check_vocabulary(row: TokenizedExample, size: int) -> None:
    for token in (min(row.ids), max(row.ids)):
        if not 0 <= token < size:
            raise InputError(
                f"{row.where}: the token id {token!s:.30} is outside the model's vocabulary of"
                f" {size:,}: was the data tokenized for another model?"
            )


def _integers(value: Any) -> list[int] | None:
    value = decoded(value)
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list):
        value = value[0]  # a batch of one, as `return_tensors` gives
    return value if isinstance(value, list) and all(isinstance(v, int) for v in value) else None
