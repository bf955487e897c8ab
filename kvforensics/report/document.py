"""A report before it has a format. All strings are plain text, which each format escapes in one place."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Strong:
    text: str
    tone: str = "plain"  # or "bad", "good" or "doubt"


@dataclass(frozen=True)
class Emphasis:
    text: str


@dataclass(frozen=True)
class Code:
    text: str


@dataclass(frozen=True)
class Hyperlink:
    text: str
    target: str  # a heading's anchor after "#", or an address


Inline = str | Strong | Emphasis | Code | Hyperlink
Line = Inline | tuple[Inline, ...]


@dataclass(frozen=True)
class Heading:
    text: str
    level: int = 3


@dataclass(frozen=True)
class Paragraph:
    text: Line
    style: str = "plain"  # or "lead" or "aside"


@dataclass(frozen=True)
class Callout:
    label: str
    text: Line
    tone: str


@dataclass(frozen=True)
class Bullets:
    items: Sequence[Line]


@dataclass(frozen=True)
class DefinitionList:
    pairs: Sequence[tuple[Line, Line]]  # label and value


@dataclass(frozen=True)
class Table:
    heads: Sequence[str]
    rows: Sequence[Sequence[Line]]
    columns: str  # a letter for each: t for text, w for a word that stays whole, n for a number, m for a time


@dataclass(frozen=True)
class CodeBlock:
    text: str
    style: str = "code"  # or "exposed", for revealed text


@dataclass(frozen=True)
class Figure:
    name: str
    png: bytes
    alt: str
    caption: str


@dataclass(frozen=True)
class PlainLines:
    """A paragraph from the notes, whose line breaks are kept."""

    lines: Sequence[Line]


Block = Heading | Paragraph | Callout | Bullets | DefinitionList | Table | CodeBlock | Figure | PlainLines


@dataclass(frozen=True)
class DocumentSection:
    title: str
    blocks: list[Block]


@dataclass(frozen=True)
class Document:
    kind: str
    title: str
    front: list[Block]  # above the table of contents
    sections: list[DocumentSection]
    footer: str

    def figures(self) -> list[Figure]:
        return [block for section in self.sections for block in section.blocks if isinstance(block, Figure)]


def inlines(line: Line) -> tuple[Inline, ...]:
    return line if isinstance(line, tuple) else (line,)


def anchor(heading: str) -> str:
    """As Markdown viewers derive it, so that one link serves both formats."""
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def link(heading: str, text: str | None = None) -> Hyperlink:
    return Hyperlink(text or heading, f"#{anchor(heading)}")


def joined(lines: Iterable[Line], between: str = ", ") -> tuple[Inline, ...]:
    return tuple(part for line in lines for part in (between, *inlines(line)))[1:]


def with_code(text: str) -> tuple[Inline, ...]:
    """Turns the parts between backticks into code. Only for our own sentences, never for users' text."""
    return tuple(Code(part) if index % 2 else part for index, part in enumerate(text.split("`")))
