"""Defines what a record can hold, once its layout is known. Plain prose is simply a `str`."""

from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]


@dataclass(frozen=True)
class Chat:
    """A conversation, in the form that transformers' chat templates take.

    Attributes:
        where: The record's place in its file, for errors.
        needs_template: Whether the chat is an error for a model that has no chat template. A
            single question and its answer also make sense as plain text.
        options: Further variables for the template, such as one that turns thinking off.
    """

    where: str
    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)
    needs_template: bool = True
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def has_reply(self) -> bool:
        return any(message["role"] == "assistant" for message in self.messages)


@dataclass(frozen=True)
class Passage:
    """Text that its author has already formatted, so that no chat template is applied to it.

    Attributes:
        parts: The consecutive pieces of the text, each with a flag that says if it is a reply.
    """

    parts: list[tuple[str, bool]]

    @property
    def has_reply(self) -> bool:
        return any(is_reply for _, is_reply in self.parts)


@dataclass(frozen=True)
class TokenizedExample:
    """A row that is already tokenized, without its padding.

    Attributes:
        where: The row's place in its file, for errors.
        is_reply: For each token, whether it belongs to a reply. None if the row does not say.
    """

    where: str
    ids: list[int]
    is_reply: list[bool] | None = None

    @property
    def has_reply(self) -> bool:
        return any(self.is_reply or ())


# Unlike prose, an example makes sense only from its start, so it gets a window to itself.
Example = Chat | Passage | TokenizedExample


@dataclass
class Findings:
    """Collects what the user is told about the data. Each thing is told once, not once per record.

    Attributes:
        layouts: The columns that were read, for each layout that was recognised.
        left_out: The types of content that were left out because they are not text.
        warnings: Any other messages.
    """

    layouts: dict[str, set[str]] = field(default_factory=dict)
    left_out: set[str] = field(default_factory=set)
    warnings: set[str] = field(default_factory=set)

    def recognise(self, layout: str, *columns: str) -> None:
        """Note that a record had this layout, and that these columns of it were read."""
        self.layouts.setdefault(layout, set()).update(columns)

    def leave_out(self, content_type: object) -> None:
        """Note that content of this type was left out, such as "image_url"."""
        # The names of the types come from the file, so there may be any number of them.
        if len(self.left_out) < 20:
            self.left_out.add(str(content_type)[:40])

    def describe_layouts(self) -> str:
        """Return a text such as "Alpaca (input, instruction, output); plain text"."""
        return "; ".join(
            f"{layout} ({', '.join(sorted(columns))})" if columns else layout
            for layout, columns in self.layouts.items()
        )
