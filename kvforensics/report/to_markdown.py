"""A document as Markdown, in GitHub's dialect."""

import re
from collections.abc import Mapping, Sequence
from urllib.parse import quote

from kvforensics.report import document as doc
from kvforensics.report.output import markdown_text
from kvforensics.text import printable

_SAFE_IN_ADDRESS = "%/:?#@&=+,;!"


def render(document: doc.Document, figure_files: Mapping[str, str]) -> str:
    contents = doc.joined((doc.link(section.title) for section in document.sections), " · ")
    blocks: list[doc.Block] = [doc.Heading(f"{document.kind}: {document.title}", 1), *document.front]
    blocks.append(doc.Paragraph(contents))
    for section in document.sections:
        blocks += [doc.Heading(section.title, 2), *section.blocks]
    parts = [*(_block(block, figure_files) for block in blocks), "---", _line(document.footer)]
    return "\n\n".join(parts) + "\n"


def _block(block: doc.Block, figure_files: Mapping[str, str]) -> str:
    match block:
        case doc.Heading():
            return f"{'#' * block.level} {_line(block.text)}"
        case doc.Paragraph():
            return _line(block.text)
        case doc.Callout():
            return f"> **{_line(block.label.upper())}** {_line(block.text)}"
        case doc.Bullets():
            return "\n".join(f"- {_line(item)}" for item in block.items)
        case doc.DefinitionList():
            return "\n".join(f"- **{_line(label)}:** {_line(answer)}" for label, answer in block.pairs)
        case doc.Table():
            return table(block)
        case doc.CodeBlock():
            text = "\n".join(map(printable, block.text.split("\n")))
            return f"{_fence(text, 3)}text\n{text}\n{_fence(text, 3)}"
        case doc.Figure():
            return f"![{_line(block.alt)}]({quote(figure_files[block.name])})\n\n*{_line(block.caption)}*"
        case doc.PlainLines():
            return "\\\n".join(map(_line, block.lines))


def table(block: doc.Table) -> str:
    rule = "|" + "".join("--:|" if column == "n" else "---|" for column in block.columns)
    return "\n".join([_row(block.heads), rule, *map(_row, block.rows)])


def _row(cells: Sequence[doc.Line]) -> str:
    return f"| {' | '.join(_line(cell, in_table=True) for cell in cells)} |"


def _line(line: doc.Line, in_table: bool = False) -> str:
    text = "".join(_inline(part, in_table) for part in doc.inlines(line)).strip()
    # At the start of a line, dashes and equals signs would make a rule or a heading.
    return re.sub(r"^[-=]", r"\\\g<0>", text)


def _inline(part: doc.Inline, in_table: bool) -> str:
    match part:
        case doc.Strong():
            return f"**{markdown_text(part.text.strip())}**"
        case doc.Emphasis():
            return f"*{markdown_text(part.text.strip())}*"
        case doc.Hyperlink():
            return f"[{markdown_text(part.text)}]({quote(part.target, safe=_SAFE_IN_ADDRESS)})"
        case doc.Code():
            text = printable(part.text).replace("|", "\\|" if in_table else "|")
            pad = " " if "`" in text else ""
            return f"{_fence(text, 1)}{pad}{text}{pad}{_fence(text, 1)}"
        case _:
            return markdown_text(part)


def _fence(text: str, min_length: int) -> str:
    """More backticks than any run of them in the text."""
    return "`" * max([min_length, *(len(run) + 1 for run in re.findall("`+", text))])
