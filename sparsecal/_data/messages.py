"""Converts the values in a record to standard forms: messages, tools, API calls and token ids."""

import ast
import json
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from itertools import compress
from typing import Any

from sparsecal._data.columns import ENVELOPES, REPLY_MASKS
from sparsecal._data.documents import Findings, Message, TokenizedExample
from sparsecal._errors import InputError
from sparsecal._utils import IGNORED_LABEL

# This maps each standard role to the names that data sets use for it.
_ROLE_NAMES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "ai"),
    "tool": ("tool", "observation", "function", "function_response", "ipython"),
    # LLaMA-Factory gives a tool call as a message of this role, whose content is the call.
    "function_call": ("function_call", "tool_call"),
}
_ROLES = {name: role for role, names in _ROLE_NAMES.items() for name in names}
# Besides messages, OpenAI's Responses API has items of these types, which have no role.
_ITEM_TYPES = ("function_call", "function_call_output", "reasoning")
# These keys of a message are converted to standard ones, and are not copied as they are.
_CONVERTED_KEYS = ("from", "value", "type", "function_call", "tool_calls", "refusal")
_OPENS_LIST_OR_OBJECT = re.compile(r"\s*[\[{]")
# `parse_literal` raises one of these for a text that is not a Python literal.
LITERAL_ERRORS = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)


def parse_literal(text: str) -> Any:
    """Parse a Python literal. The text may be prose, so warnings about its escapes are hidden."""
    with warnings.catch_warnings(action="ignore"):
        return ast.literal_eval(text)


def parse_nested(value: Any) -> Any:
    """Parse a string that spells a list or an object, as a table's cell may. Keep other values."""
    if isinstance(value, str) and _OPENS_LIST_OR_OBJECT.match(value):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
        # pandas writes a cell as Python prints it, which is not JSON.
        with suppress(*LITERAL_ERRORS):
            return parse_literal(value)
    return value


def as_messages(value: Any) -> list[Any] | None:
    """Return a value as a list of raw messages for `read_messages`, or None if it is not one."""
    parsed = parse_nested(value)
    items = [parse_nested(item) for item in parsed] if isinstance(parsed, list) else [parsed]
    if not items or not all(isinstance(item, dict) for item in items):
        return None
    roles = [_role(item) for item in items if _role(item) or item.get("type") not in _ITEM_TYPES]
    if isinstance(value, str):
        # A string gets a stricter test, since a reply may well be JSON with a "role" or a "type".
        has_content = any(key in items[0] for key in ("content", "value", "type"))
        return items if has_content and all(role in _ROLE_NAMES for role in roles) else None
    has_turn = len(roles) < len(items) or any(roles)
    return items if has_turn and all(_role(item) or "type" in item for item in items) else None


def read_messages(items: list[Any], findings: Findings) -> list[Message]:
    """Convert a chat's raw messages, or the items of the Responses API, to standard messages."""
    messages: list[Message] = []
    for item in items:
        item_type = item.get("type")
        if _role(item):
            messages.append(_read_message(item, findings))
        elif item_type == "function_call":
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            messages[-1].setdefault("tool_calls", []).append(_read_tool_call(item))
        elif item_type == "function_call_output":
            result = {"tool_call_id": item.get("call_id"), "content": item.get("output") or ""}
            messages.append(_read_message({"role": "tool"} | result, findings))
        else:
            findings.leave_out(item_type)
    return messages


def read_tools(value: Any, findings: Findings) -> list[dict[str, Any]]:
    """Convert a record's tools to a list of {"type": "function", "function": schema}."""
    tools = []
    for tool in map(parse_nested, as_list(parse_nested(value))):
        if not isinstance(tool, dict):
            findings.leave_out("tools that are not a JSON schema")
        elif isinstance(tool.get("function"), dict):
            tools.append({"type": "function", "function": tool["function"]})
        elif tool.get("type", "function") == "function":
            schema = {key: part for key, part in tool.items() if key != "type"}
            tools.append({"type": "function", "function": schema})
        else:
            # The API's provider runs this tool, such as web_search, so it has no schema.
            findings.leave_out(tool["type"])
    return tools


def template_options(value: Any) -> dict[str, Any]:
    """Read `chat_template_kwargs`, which holds further variables for the chat template.

    Args:
        value: A dict, its JSON text, or None.

    Returns:
        The variables that are not null. A table has a null for a name that only other rows set.

    Raises:
        InputError: If the value is not a JSON object.
    """
    options = parse_nested(value or {})
    if not isinstance(options, dict) or not all(isinstance(name, str) for name in options):
        raise InputError(f"chat_template_kwargs must be a JSON object, not {value!r:.60}")
    return {name: option for name, option in options.items() if option is not None}


def clean(text: str) -> str:
    """Return the text with Unix line ends, or raise an `InputError` if it is not valid Unicode."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError("not valid JSON text: it holds half of a \\u surrogate pair") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _role(item: dict[str, Any]) -> str | None:
    """Return the standard name of a message's role. An unknown role keeps its name."""
    name = item.get("role") or item.get("from")
    return _ROLES.get(name.strip().casefold(), name) if isinstance(name, str) else None


def _read_message(item: dict[str, Any], findings: Findings) -> Message:
    role = _role(item)
    contents = (item.get(key) for key in ("content", "value", "refusal"))
    content = next((value for value in contents if value is not None), None)
    calls = item.get("tool_calls") or item.get("function_call")
    if role == "function_call":
        role, content, calls = "assistant", "", content
    if content is None and (calls or (role == "assistant" and "content" in item)):
        content = ""
    if content is None:
        raise InputError(f"a message needs a 'role' and a 'content', but found {item!r:.60}")
    # Other keys, such as `name` and `reasoning_content`, are kept, since the template may use them.
    message = {k: v for k, v in item.items() if v is not None and k not in _CONVERTED_KEYS}
    message |= {"role": role, "content": clean(_content_as_text(content, role, findings))}
    if calls := parse_nested(calls):
        message["tool_calls"] = [_read_tool_call(call) for call in as_list(calls)]
    return message


def as_list(value: Any) -> list[Any]:
    """Return a list as it is, and wrap any other value in a list."""
    return value if isinstance(value, list) else [value]


def _content_as_text(content: Any, role: str | None, findings: Findings) -> str:
    """Join the text parts of a message's content. Other parts, such as images, are left out."""
    if isinstance(content, str):
        return content
    parts = as_list(content)
    is_typed = all(isinstance(part, dict) and "type" in part for part in parts)
    # A tool may return any JSON value, and not only typed parts.
    if role == "tool" and not is_typed:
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


def _read_tool_call(call: Any) -> dict[str, Any]:
    """Convert a tool call to the form that chat templates take."""
    call = parse_nested(call)
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InputError(f"a tool call needs a 'name', but found {call!r:.60}")
    # APIs send the arguments as a string of JSON, and templates expect the object.
    arguments = parse_nested(function.get("arguments") or {})
    result = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    call_id = call.get("call_id") or call.get("id")
    return {"id": call_id, **result} if call_id else result


# An object that has one of these fields, with a value of that type, is part of a call to an API.
_API_FIELDS = {"messages": list, "choices": list, "status_code": int}
_API_FIELDS |= {"body": dict, "error": dict, "message": dict}


def flatten_api_call(record: dict[str, Any], depth: int = 3) -> dict[str, Any]:
    """Merge the request and the response of a logged API call into one flat record.

    Of two fields with the same name, the outer one wins, and the request's wins over the
    response's. A record that is not such a call stays as it is.

    Args:
        record: A record of any layout.
        depth: How many levels of nesting to unwrap at most.
    """
    for name in ENVELOPES if depth else ():
        if name in record and _is_envelope(name, record[name]):
            outer = {key: record[key] for key in record if key != name and is_filled(record[key])}
            record = flatten_api_call(parse_nested(record[name]), depth - 1) | outer
    return record


def is_filled(value: Any) -> bool:
    """Say whether a column holds anything. Unlike `bool`, this counts 0 and False as values."""
    return value is not None and value != "" and value != []


def _is_envelope(name: str, value: Any) -> bool:
    """Say whether a column holds an API's request or response, and not a model's answer in JSON."""
    inner = parse_nested(value)
    if not isinstance(inner, dict) or "role" in inner or "from" in inner:
        return False
    if name.startswith(("request", "body")) or (name == "response" and isinstance(value, dict)):
        return True
    has_api_field = any(isinstance(inner.get(key), _API_FIELDS[key]) for key in _API_FIELDS)
    return has_api_field or inner.get("object") == "response"


def read_tokens(value: Any, row: Mapping[str, Any], where: str) -> TokenizedExample | str:
    """Read a row that is already tokenized.

    Args:
        value: The token ids.
        row: All columns of the row, which may include an attention mask and a mask of the replies.
        where: The row's place in its file, for errors.

    Returns:
        The ids without their padding, or an empty string if no id is left.
    """
    ids = _integers(value)
    if ids is None:
        raise InputError(f"token ids must be a list of whole numbers, not {value!r:.60}")
    attention_mask = _integers(row.get("attention_mask", [1] * len(ids)))
    if attention_mask is None or len(attention_mask) != len(ids):
        raise InputError("'attention_mask' must hold a 0 or a 1 for each token")
    is_reply = None
    for name in REPLY_MASKS:
        # A classifier's `labels` has another length than the ids, and does not mark replies.
        if (mask := _integers(row.get(name))) and len(mask) == len(ids):
            not_reply = IGNORED_LABEL if name == "labels" else 0
            is_reply = [flag != not_reply for flag in compress(mask, attention_mask)]
            break
    ids = list(compress(ids, attention_mask))
    return TokenizedExample(where, ids, is_reply) if ids else ""


def check_vocabulary(row: TokenizedExample, size: int) -> None:
    """Raise an `InputError` if a row has a token id outside a vocabulary of this size."""
    for token in (min(row.ids), max(row.ids)):
        if not 0 <= token < size:
            raise InputError(
                f"{row.where}: the token id {token!s:.30} is outside the model's vocabulary of"
                f" {size:,}: was the data tokenized for another model?"
            )


def _integers(value: Any) -> list[int] | None:
    """Return a value as a list of integers, or None if it is not one."""
    value = parse_nested(value)
    # A tokenizer that was called with `return_tensors` gives a batch of one.
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list):
        value = value[0]
    return value if isinstance(value, list) and all(isinstance(v, int) for v in value) else None
