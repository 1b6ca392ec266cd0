"""Knows the column names that TRL, Axolotl, LLaMA-Factory and OpenAI-style APIs use.

Names are matched regardless of case, and a space counts as an underscore. In this folder, `wanted`
always holds the columns that the user named with --text-column, and is empty if there are none.
"""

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
# An API's log keeps the request and the response inside these columns. Requests come first.
ENVELOPES = ("request", "request_body", "body", "input", "response", "response_body", "output")

# Any one of these columns makes a record readable.
_SUFFICIENT = {"text", *CHATS, "input_ids", "segments", "prompt", "chosen", "completion"}
_SUFFICIENT |= {"request", "request_body", "unanswerable_question"}
# These columns make a record readable only together with a reply. Alone, they may mean anything.
_QUESTIONS = {*PROMPTS, *CONTEXTS, "input"}
_KNOWN = _SUFFICIENT | _QUESTIONS | {*SYSTEMS, *REPLIES, *TOOLS, *REPLY_MASKS, *ENVELOPES}
_KNOWN |= {"history", "choices", "attention_mask", "model", "error", TEMPLATE_OPTIONS}


def is_readable(names: Collection[str], wanted: tuple[str, ...] = ()) -> bool:
    """Say whether the names include all wanted columns or, if none is wanted, a known layout's."""
    present = set(map(_normalize, names))
    if wanted:
        return present.issuperset(map(_normalize, split_wanted(names, wanted)))
    return bool(present & _SUFFICIENT or (present & _QUESTIONS and present.intersection(REPLIES)))


def is_known(name: str) -> bool:
    """Say whether any known layout has a column of this name."""
    return _normalize(name) in _KNOWN


def split_wanted(names: Collection[str], wanted: tuple[str, ...]) -> list[str]:
    """Split the values of --text-column at commas, unless a column has the comma in its name."""
    present, columns = set(map(_normalize, names)), []
    for value in wanted:
        columns += [value] if _normalize(value) in present else value.split(",")
    return columns


def find_columns(names: Collection[str], wanted: tuple[str, ...], where: str) -> dict[str, str]:
    """Find the wanted columns and all known columns among those of a record.

    Args:
        names: The record's column names.
        wanted: The columns that the user named.
        where: The record's place in its file, for an error.

    Returns:
        {standard or wanted name: the record's spelling of it}.

    Raises:
        InputError: If several of the record's columns match one name.
    """
    try:
        return _match_columns(tuple(names), wanted)
    except KeyError as clash:
        raise _column_error(f"more than one {clash.args[0]!r} column", names, where) from None


def missing_column(names: Collection[str], wanted: tuple[str, ...], where: str) -> InputError:
    """Return the error for a record whose columns are not readable."""
    if not wanted:
        return _column_error("no 'text', 'messages' or other known column", names, where)
    absent = next(name for name in split_wanted(names, wanted) if not is_readable(names, (name,)))
    return _column_error(f"no {absent!r} column", names, where)


# Caching pays because nearly every record has the same columns as the one before it.
@lru_cache(maxsize=16)
def _match_columns(names: tuple[str, ...], wanted: tuple[str, ...]) -> dict[str, str]:
    """Do the work of `find_columns`. An ambiguous name is raised as a `KeyError`."""
    known, spellings = sorted(_KNOWN.intersection(map(_normalize, names))), {}
    for target in (*split_wanted(names, wanted), *known):
        exact = [name for name in names if name == target]
        matches = exact or [name for name in names if _normalize(name) == _normalize(target)]
        if len(matches) > 1:
            raise KeyError(target)
        if matches:
            spellings[target] = matches[0]
    return spellings


def _normalize(name: str) -> str:
    return name.strip().casefold().replace(" ", "_")


def _column_error(problem: str, names: Collection[str], where: str) -> InputError:
    present = name_some((repr(name[:40]) for name in names), most=8) or "none"
    return InputError(f"{where}: {problem} (it has {present}); see --text-column")
