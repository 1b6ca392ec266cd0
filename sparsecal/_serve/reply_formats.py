"""How chat templates write reasoning and tool calls, for tokenizers that do not say so themselves.

Each format is described twice. A field of a transformers response template reads it, and a few
pieces of text let grammar.py enforce it. In the patterns, `\\s*` keeps the white space around a
marker out of the answer.
"""

import re
from typing import Any, Literal, NamedTuple


class ReasoningFormat(NamedTuple):
    """The markers before and after a model's reasoning."""

    opener: str
    closer: str


REASONING_FORMATS = (
    ReasoningFormat("<think>", "</think>"),
    ReasoningFormat("[THINK]", "[/THINK]"),
    ReasoningFormat("<|channel>thought\n", "<channel|>"),
)


class CallFormat(NamedTuple):
    """One way of writing tool calls.

    Attributes:
        name: The format's name in the docs.
        signature: A regular expression that finds this format in a rendered chat.
        field: The `tool_calls` field of a response template.
        opener: The marker with which the calls begin, or "" if there is none.
        call: One call. NAME and ARGUMENTS stand for those, and ~ for optional white space.
        arguments: The syntax of the arguments.
        around: The text before and after all the calls, following the opener.
        separator: The text between two calls, or None if there can be only one.
        body: A regular expression that the field's whole text must match, for a parser that would
            accept a malformed call.
    """

    name: str
    signature: str
    field: dict[str, Any]
    opener: str
    call: str
    arguments: Literal["json", "xml", "gemma", "python"] = "json"
    around: tuple[str, str] = ("", "")
    separator: str | None = None
    body: str = ".*"

    def is_in(self, chat: str) -> bool:
        """Say whether a rendered chat shows this format."""
        return re.search(self.signature, chat) is not None


# The chat from which a template's format is learnt offers this tool, and has this call.
_PROBE_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}}
PROBE_TOOL = {
    "type": "function",
    "function": {"name": "probe", "description": "A probe.", "parameters": _PROBE_PARAMETERS},
}
PROBE_CALL = {
    "id": "a" * 9,
    "type": "function",
    "function": {"name": "probe", "arguments": {"x": "y"}},
}

_JSON_CALL = '{"name":~"NAME",~"arguments":~ARGUMENTS}'
# This is for the formats whose opening pattern captures the name, and whose content is the rest.
_NAMED = {"transform": {"function": {"name": "{name}", "arguments": "{content}"}}}
_ANSWER_START = "|".join(["^", *(re.escape(form.closer) + r"\s*" for form in REASONING_FORMATS)])
_BARE_JSON_FIELD = _NAMED | {
    "open_pattern": rf"(?:(?<={_ANSWER_START})\s*|<\|python_tag\|>)"
    r'\{\s*"name":\s*"(?P<name>[^"]+)",\s*"(?:parameters|arguments)":',
    "close_pattern": r"\}\s*\Z",
    "content": "json",
}

# The first format whose signature matches is taken.
CALL_FORMATS = (
    CallFormat(
        "Qwen XML",
        r"<tool_call>\s*<function=",
        _NAMED
        | {
            "open_pattern": r"\s*<tool_call>\s*<function=(?P<name>[^>\n]+)>",
            "close_pattern": r"\s*</tool_call>\s*",
            "content": "xml-inline",
            # Only one newline belongs to each tag, so that a value keeps its own white space.
            "content_args": {
                "tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"
            },
        },
        "<tool_call>",
        "~<function=NAME>~ARGUMENTS</function>~</tool_call>",
        "xml",
        separator="~<tool_call>",
        body=r"(?:\s*<parameter=[^>\n]+>(?:(?!</parameter>|\n<parameter=).)*</parameter>)*"
        r"\s*</function>\s*",
    ),
    CallFormat(
        "Gemma 4",
        r"<\|tool_call>call:",
        _NAMED
        | {
            "open_pattern": r"\s*<\|tool_call>call:(?P<name>[\w.:-]+)",
            "close_pattern": r"<tool_call\|>\s*",
            "content": "json",
            "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
        },
        "<|tool_call>",
        "call:NAME{ARGUMENTS}<tool_call|>",
        "gemma",
        separator="<|tool_call>",
    ),
    CallFormat(
        "Mistral",
        r"\[TOOL_CALLS\]probe",
        _NAMED
        | {
            "open_pattern": r"\s*\[TOOL_CALLS\](?P<name>[^\[\s]+)(?:\[CALL_ID\]\w+)?\[ARGS\]",
            "close_pattern": r"(?=\[TOOL_CALLS\])",
            "content": "json",
        },
        "[TOOL_CALLS]",
        "NAME[ARGS]ARGUMENTS",
        separator="[TOOL_CALLS]",
    ),
    CallFormat(
        "Mistral JSON list",
        r"\[TOOL_CALLS\]\s*\[",
        {"open_pattern": r"\s*\[TOOL_CALLS\]", "content": "json"},
        "[TOOL_CALLS]",
        _JSON_CALL,
        around=("~[", "]"),
        separator=",~",
    ),
    CallFormat(
        "Granite 3 JSON list",
        r"<\|tool_call\|>",
        {"open_pattern": r"\s*<\|?tool_call\|?>", "content": "json"},
        "<|tool_call|>",
        _JSON_CALL,
        around=("~[", "]"),
        separator=",~",
    ),
    CallFormat(
        "LFM2 Python list",
        r"<\|tool_call_start\|>|<\|tool_list_start\|>",
        {
            "open_pattern": r"\s*<\|tool_call_start\|>",
            "close_pattern": r"<\|tool_call_end\|>\s*",
            "content": "python-call-list",
        },
        "<|tool_call_start|>",
        "NAME(ARGUMENTS)",
        "python",
        around=("[", "]<|tool_call_end|>"),
        separator=",~",
    ),
    CallFormat(
        "JSON in tags",
        r'<tool_call>\s*\{"name"',
        {"open_pattern": r"\s*<tool_call>", "close_pattern": r"</tool_call>\s*", "content": "json"},
        "<tool_call>",
        f"~{_JSON_CALL}~</tool_call>",
        separator="~<tool_call>",
    ),
    CallFormat(
        "Llama 3",
        r'\{"name": "probe", "parameters": \{"x"',
        _BARE_JSON_FIELD,
        "",
        _JSON_CALL.replace("arguments", "parameters"),
    ),
)

# A model whose template has no known format is held to this one, if a request forces a call.
BARE_JSON = CallFormat("bare JSON", "", _BARE_JSON_FIELD, "", _JSON_CALL)


def response_template(
    reasoning: ReasoningFormat | None, calls: CallFormat | None
) -> dict[str, Any] | None:
    """Build the transformers response template that reads a model's replies.

    Args:
        reasoning: How the model marks its reasoning, or None if it has none.
        calls: How it writes tool calls, or None if it may not call any.

    Returns:
        The template, whose parser must get no more of the prompt than an open reasoning marker.
        None if a reply can only be plain text.
    """
    fields: dict[str, Any] = {}
    if reasoning:
        # Only the start of a reply can be reasoning. The answer's first line keeps its indentation.
        opener = rf"^\s*{re.escape(reasoning.opener.strip())}\s*"
        closer = rf"\s*{re.escape(reasoning.closer)}(?:\s*\n| )?"
        fields["reasoning_content"] = {"open_pattern": opener, "close_pattern": closer}
    if calls:
        fields["tool_calls"] = calls.field | {"repeats": True}
    return {"start_anchor_pattern": "^", "fields": fields | {"content": {}}} if fields else None
