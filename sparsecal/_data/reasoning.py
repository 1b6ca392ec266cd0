"""Puts back the reasoning of a chat's last reply, where the template drops it.

Such a template is made for history, in which reasoning is left out. But the model decodes all of
it, so the text to calibrate on is the prompt for that reply, and then what the model writes.
"""

from dataclasses import replace
from typing import NamedTuple

from sparsecal._data.documents import Chat, Findings, Message
from sparsecal._data.template import Span, Template, common_length

_OPEN, _CLOSE = "<think>", "</think>"
_KEYS = ("reasoning_content", "reasoning", "thinking")  # by API, and by template


class Reasoned(NamedTuple):
    text: str
    replies: list[Span]


def _thought_of(message: Message) -> tuple[str, str]:
    """The reasoning as it stands between its tags, and the white space behind them."""
    before, tag, answer = message["content"].rpartition(_CLOSE)
    if tag:
        return before.lstrip().removeprefix(_OPEN), answer[: len(answer) - len(answer.lstrip())]
    apart = (message[key] for key in _KEYS if isinstance(message.get(key), str))
    return f"\n{next(apart, '').strip()}\n", "\n\n"


def with_reasoning(
    template: Template, chat: Chat, text: str, findings: Findings
) -> Reasoned | None:
    """None if `text`, which is the rendered chat, lacks nothing that the model would decode."""
    *history, last = chat.messages
    thought, gap = _thought_of(last)
    if last["role"] != "assistant" or not history or thought.strip() in text:
        return None
    if _CLOSE not in template.source_for(chat):
        # The template may read it under another name.
        chat = replace(chat, messages=[*history, last | dict.fromkeys(_KEYS, thought.strip())])
        if thought.strip() in (text := template.render(chat)):
            return Reasoned(text, list(template.find_replies(chat, text)))
        findings.warnings.add("the model's chat template has no place for the replies' reasoning")
        return None
    prompt = template.render(chat, history, add_generation_prompt=True)
    if prompt.rstrip().endswith(_CLOSE):  # thinking is turned off, so none would be decoded
        return None
    *earlier, (start, end) = template.find_replies(chat, text)
    if prompt.rstrip().endswith(_OPEN):
        thought = thought.lstrip() if prompt[-1].isspace() else thought
    else:
        thought = _OPEN + thought
    # The template may have written an empty pair of tags in its place.
    answer = text[start:end].rpartition(_CLOSE)[2].lstrip()
    decoded = prompt + thought + _CLOSE + gap + answer
    shared = [span for span in earlier if span[1] <= common_length(prompt, text)]
    return Reasoned(decoded + text[end:], [*shared, (len(prompt), len(decoded))])
