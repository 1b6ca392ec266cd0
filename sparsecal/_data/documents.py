"""What a record holds, once its layout is known. Plain prose is just a `str`."""

from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]


@dataclass(frozen=True)
class Chat:
    """Messages and tools, in the form that transformers' chat templates take."""

    where: str
    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)
    needs_template: bool = True  # a question and its answer also make sense as plain text
    options: dict[str, Any] = field(default_factory=dict)  # for the template, such as thinking off


@dataclass(frozen=True)
class Passage:
    """Text that its author has already formatted, in parts that are or are not a reply."""

    parts: list[tuple[str, bool]]


@dataclass(frozen=True)
class TokenizedExample:
    """A row that is already tokenized, without its padding."""

    where: str
    ids: list[int]
    is_reply: list[bool] | None = None


# An example has a start that matters, so it gets a window to itself.
Example = Chat | Passage | TokenizedExample


@dataclass
class Findings:
    """What the user is told once, however many records show it."""

    layouts: dict[str, set[str]] = field(default_factory=dict)  # the columns read, by layout
    left_out: set[str] = field(default_factory=set)  # kinds of content that are no text
    warnings: set[str] = field(default_factory=set)

    def recognise(self, layout: str, *columns: str) -> None:
        self.layouts.setdefault(layout, set()).update(columns)

    def leave_out(self, kind: object) -> None:
        if len(self.left_out) < 20:  # the file names the kinds, so there may be no end to them
            self.left_out.add(str(kind)[:40])

    def describe_layouts(self) -> str:
        return "; ".join(
            f"{layout} ({', '.join(sorted(columns))})" if columns else layout
            for layout, columns in self.layouts.items()
        )
