"""What a person wrote, as blocks. Paragraphs, lists, tables and code keep their shape; all else is plain text."""

import re
from collections.abc import Iterator
from itertools import groupby

from kvforensics.report.document import Block, Bullets, CodeBlock, Heading, PlainLines, Table
from kvforensics.report.notes import FENCE

BULLET = re.compile(r"\s*[-*+•]\s+(?=\S)")
_HEADING = re.compile(r"\s*#{1,6}\s+(?=\S)")
_RULE = re.compile(r"[\s|:]*-[\s|:-]*")


def blocks(text: str) -> Iterator[Block]:
    for shape, run in groupby(_shaped(text.expandtabs(4)), key=lambda pair: pair[0]):
        lines = [line for _, line in run]
        if shape == "code":
            yield CodeBlock("\n".join(lines))
        elif shape == "heading":
            yield from (Heading(_HEADING.sub("", line, count=1), 4) for line in lines)
        elif shape == "list":
            yield _list(lines)
        elif shape == "table":
            yield _table(lines)
        elif shape == "text":
            yield PlainLines([line.strip() for line in lines])


def _shaped(text: str) -> Iterator[tuple[str, str]]:
    shape = "blank"
    for line in text.split("\n"):
        if FENCE.fullmatch(line) and len(line.split()) == 1:
            shape = "blank" if shape == "code" else "code"
            yield "blank", ""
            continue
        if shape != "code":
            shape = _shape(line, shape)
        yield shape, line


def _shape(line: str, before: str) -> str:
    if not line.strip():
        return "blank"
    if BULLET.match(line) or (before == "list" and line.startswith(" ")):
        return "list"
    return "heading" if _HEADING.match(line) else "table" if line.lstrip().startswith("|") else "text"


def _list(lines: list[str]) -> Bullets:
    items: list[str] = []
    for line in lines:
        if bullet := BULLET.match(line):
            items.append(line[bullet.end() :].strip())
        else:
            items[-1] += f" {line.strip()}"
    return Bullets(items)


def _table(lines: list[str]) -> Block:
    heads, *rows = ([cell.strip() for cell in line.strip()[1:].removesuffix("|").split("|")] for line in lines)
    if not rows or not _RULE.fullmatch(lines[1]) or any(len(row) != len(heads) for row in rows):
        return CodeBlock("\n".join(lines))
    return Table(heads, rows[1:], "t" * len(heads))
