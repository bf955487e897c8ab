"""Markdown from the notes file, as blocks of a report.

Paragraphs, lists, tables and code keep their shape, and so do links and emphasis. HTML and images stay plain text.
"""

import re
from collections.abc import Callable, Iterator

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

from kvforensics.report.document import (
    Block,
    Bullets,
    Code,
    CodeBlock,
    Emphasis,
    Heading,
    Hyperlink,
    Inline,
    Line,
    PlainLines,
    Strong,
    Table,
)

_BULLET = re.compile(r"^\s*[-*+•]\s+(?=\S)")
# Without the list rule, since the report has only flat lists and the parser drops what is nested very deeply.
_PARSER = MarkdownIt("zero", {"html": False}).enable(["fence", "heading", "table"])
_INLINE_PARSER = MarkdownIt("zero", {"html": False}).enable(["autolink", "backticks", "emphasis", "link"])
_SAFE_ADDRESS = re.compile(r"https?://|mailto:", re.IGNORECASE)


def blocks(text: str) -> Iterator[Block]:
    text = text.expandtabs(4)
    lines = text.split("\n")
    for node in SyntaxTreeNode(_PARSER.parse(text)).children:
        source = lines[slice(*node.map)] if node.map else []
        if node.type == "heading":
            yield Heading(node.children[0].content, 4)
        elif node.type == "fence":
            # One word after the fence names the language. More are the writer's text.
            opening = f"{node.info.strip()}\n" if len(node.info.split()) > 1 else ""
            yield CodeBlock(opening + node.content.removesuffix("\n"))
        elif node.type == "table":
            yield from _table(node, source)
        else:
            yield from _paragraph(source)


def inline(text: str) -> Line:
    """If it has a link that we would not make, it stays as it was typed, so that nothing of it is lost."""
    nodes = SyntaxTreeNode(_INLINE_PARSER.parseInline(text)).children[0].children
    links = [each for node in nodes for each in node.walk() if each.type == "link"]
    if "![" in text or not all(map(_is_plain_link, links)):
        return text
    if all(node.type == "text" for node in nodes):
        return text
    return tuple(part for node in nodes for part in _inlines(node, str))


def _is_plain_link(link: SyntaxTreeNode) -> bool:
    return bool(link.children and _SAFE_ADDRESS.match(str(link.attrs["href"]))) and "title" not in link.attrs


def _inlines(node: SyntaxTreeNode, style: Callable[[str], Inline]) -> Iterator[Inline]:
    """A report's styles do not nest, so the innermost counts."""
    if node.type == "link":
        yield Hyperlink("".join(each.content for each in node.walk() if each.token), str(node.attrs["href"]))
    elif node.type == "code_inline":
        yield Code(node.content)
    elif node.type in ("strong", "em"):
        for child in node.children:
            yield from _inlines(child, Strong if node.type == "strong" else Emphasis)
    elif words := node.content.strip():
        before, _, after = node.content.partition(words)
        yield from filter(None, (before, style(words), after))
    else:
        yield node.content


def without_bullet(line: str) -> str:
    return _BULLET.sub("", line)


def _paragraph(lines: list[str]) -> Iterator[Block]:
    """Its lists and runs of plain lines. An indented line continues a list's item."""
    runs: list[tuple[type[Bullets | PlainLines], list[str]]] = []
    for line in lines:
        bullet = _BULLET.match(line)
        previous = runs[-1][0] if runs else None
        if previous is Bullets and not bullet and line.startswith(" "):
            runs[-1][1][-1] += f" {line.strip()}"
            continue
        kind = Bullets if bullet else PlainLines
        if kind is not previous:
            runs.append((kind, []))
        runs[-1][1].append(without_bullet(line).strip())
    return (kind(list(map(inline, texts))) for kind, texts in runs)


def _table(node: SyntaxTreeNode, source: list[str]) -> Iterator[Block]:
    heads, *rows = ([cell.children[0].content for cell in row.children] for row in node.walk() if row.type == "tr")
    # The parser takes the text right below a table for more rows, and drops surplus cells.
    end = next((number for number, line in enumerate(source) if number > 1 and "|" not in line), len(source))
    cell_counts = {len(re.split(r"(?<!\\)\|", re.sub(r"^\s*\||\|\s*$", "", line))) for line in source[:end]}
    if cell_counts == {len(heads)}:
        yield Table(heads, [list(map(inline, row)) for row in rows[: end - 2]], "t" * len(heads))
    else:
        yield CodeBlock("\n".join(source[:end]))
    yield from _paragraph(source[end:])
