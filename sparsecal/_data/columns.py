"""The column names that TRL, Axolotl, LLaMA-Factory and OpenAI-style APIs use."""

from collections.abc import Collection
from functools import lru_cache

from sparsecal._errors import InputError
from sparsecal._utils import name_some

# Within each group, the first column that holds a value is the one that is read.
CHATS = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue")
SYSTEMS = ("system", "system_prompt", "instructions")
CONTEXTS = ("context", "article")
PROMPTS = ("instruction", "prompt", "question", "query", "message_1", "unanswerable_question")
CHOSEN = ("chosen", "chosen_response", "preferred_output")
REPLIES = (
    *("completion", *CHOSEN, "output", "response", "revision", "answer", "generation"),
    *("message_2", "solution", "explanation", "completions", "answers", "summary", "message"),
)
TEMPLATE_OPTIONS = "chat_template_kwargs"
TOOLS = ("tools", "functions")
REPLY_MASKS = ("assistant_masks", "completion_mask", "labels")
# An API's log keeps the request and the response inside these. Requests come first.
ENVELOPES = ("request", "request_body", "body", "input", "response", "response_body", "output")

# Any one of these makes a record readable.
_SUFFICIENT = {"text", *CHATS, "input_ids", "segments", "prompt", "chosen", "completion"}
_SUFFICIENT |= {"request", "request_body", "unanswerable_question"}
# These do so only beside a reply: alone, they may mean anything.
_QUESTIONS = {*PROMPTS, *CONTEXTS, "input"}
_KNOWN = _SUFFICIENT | _QUESTIONS | {*SYSTEMS, *REPLIES, *TOOLS, *REPLY_MASKS, *ENVELOPES}
_KNOWN |= {"history", "choices", "attention_mask", "model", "error", TEMPLATE_OPTIONS}


def is_readable(names: Collection[str], wanted: tuple[str, ...] = ()) -> bool:
    """Whether the names include all the wanted ones, or else those of some layout."""
    have = set(map(_fold, names))
    if wanted:
        return have.issuperset(map(_fold, spelled_out(names, wanted)))
    return bool(have & _SUFFICIENT or (have & _QUESTIONS and have.intersection(REPLIES)))


def is_known(name: str) -> bool:
    return _fold(name) in _KNOWN


def spelled_out(names: Collection[str], wanted: tuple[str, ...]) -> list[str]:
    """--text-column's names. A comma divides them, unless a column has it in its own name."""
    have = set(map(_fold, names))
    return [
        part for each in wanted for part in ([each] if _fold(each) in have else each.split(","))
    ]


def find_columns(names: Collection[str], wanted: tuple[str, ...], where: str) -> dict[str, str]:
    """{standard name: the record's own spelling} of the wanted columns and all known ones."""
    try:
        return _find(tuple(names), wanted)
    except KeyError as clash:
        raise _error(f"more than one {clash.args[0]!r} column", names, where) from None


def missing_column(names: Collection[str], wanted: tuple[str, ...], where: str) -> InputError:
    if not wanted:
        return _error("no 'text', 'messages' or other known column", names, where)
    absent = next(name for name in spelled_out(names, wanted) if not is_readable(names, (name,)))
    return _error(f"no {absent!r} column", names, where)


@lru_cache(maxsize=16)  # nearly every record has the columns of the one before
def _find(names: tuple[str, ...], wanted: tuple[str, ...]) -> dict[str, str]:
    found = {}
    for target in (*spelled_out(names, wanted), *sorted(_KNOWN.intersection(map(_fold, names)))):
        exact = [name for name in names if name == target]
        matches = exact or [name for name in names if _fold(name) == _fold(target)]
        if len(matches) > 1:
            raise KeyError(target)
        if matches:
            found[target] = matches[0]
    return found


def _fold(name: str) -> str:
    return name.strip().casefold().replace(" ", "_")


def _error(problem: str, names: Collection[str], where: str) -> InputError:
    has = name_some((repr(name[:40]) for name in names), most=8) or "none"
    return InputError(f"{where}: {problem} (it has {has}); see --text-column")
