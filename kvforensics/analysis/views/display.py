"""Results as HTML, for a notebook's cell. Colours other than a verdict's are the theme's own."""

import html
from collections.abc import Iterable

from kvforensics.analysis.views import terminal, wording
from kvforensics.events.model import Record

BAD, DOUBT, GOOD, PLAIN = "#b3261e", "#8a5a00", "#1b6b3a", "#555f6b"
_VERDICTS = {"leak": BAD, "corrupt": BAD, "inconclusive": DOUBT, "clean": GOOD}
_UNFOLDED = 3
_CELL = 'style="text-align:left;vertical-align:top"'


def _text(value: object) -> str:
    return html.escape(wording.printable(value))


def cell(*blocks: str) -> str:
    # Without these classes, Jupyter would typeset a name such as $x^$.
    return f'<div class="tex2jax_ignore mathjax_ignore" style="overflow-wrap:anywhere">{"".join(blocks)}</div>'


def banner(label: str, colour: str, words: str) -> str:
    badge = f"background:{colour};color:#fff;padding:.15em .6em;border-radius:.25em;margin-right:.6em"
    return f'<p style="font-size:1.15em;margin:.6em 0"><b style="{badge}">{_text(label)}</b> {_text(words)}</p>'


def paragraphs(lines: Iterable[str]) -> str:
    return "".join(f'<p style="margin:.35em 0">{_text(line)}</p>' for line in lines)


def bullet_list(title: str, lines: list[str]) -> str:
    items = "".join(f"<li>{_text(line)}</li>" for line in lines)
    return f'<p style="margin:.6em 0 .2em"><b>{_text(title)}</b></p><ul>{items}</ul>' if lines else ""


def quoted(text: str) -> str:
    lines = "\n".join(map(_text, text.split("\n")))
    return (
        f'<pre style="white-space:pre-wrap;border-left:3px solid {PLAIN};padding:.4em .8em;margin:.5em 0">{lines}</pre>'
    )


def table(rows: Iterable[Iterable[str]], heads: Iterable[str] = ()) -> str:
    head = "".join(f"<th {_CELL}>{_text(each)}</th>" for each in heads)
    body = "".join(f"<tr>{''.join(f'<td {_CELL}>{_text(each)}</td>' for each in row)}</tr>" for row in rows)
    head = f"<thead><tr>{head}</tr></thead>" if head else ""
    return f'<table style="margin:.5em 0;table-layout:auto">{head}<tbody>{body}</tbody></table>' if body else ""


def _finding(finding: Record, unfolded: bool) -> str:
    witness = finding["witness"][: terminal.MAX_WITNESS_LINES]
    more = len(finding["witness"]) - len(witness)
    return (
        f'<details{" open" * unfolded} style="border-left:3px solid {BAD};padding:.1em .8em;margin:.7em 0">'
        f'<summary style="cursor:pointer"><b>{finding["id"]}</b> {_text(wording.what_happened(finding))}</summary>'
        + paragraphs([f"A {wording.finding_title(finding)}, in pool {wording.pool_label(finding)}."])
        + table((wording.format_moment(line), wording.witness_line(finding, line)) for line in witness)
        + paragraphs([f"And {wording.counted(more, 'more event')}; `.witness` has all."] * bool(more))
        + paragraphs([*wording.remarks(finding), f"Look at: {wording.advice(finding)}"])
        + "</details>"
    )


def findings_html(records: list[Record]) -> str:
    shown = [_finding(each, index < _UNFOLDED) for index, each in enumerate(records[: terminal.MAX_FINDINGS])]
    more = len(records) - len(shown)
    return "".join(shown) + paragraphs(
        [f"And {wording.counted(more, 'more finding')}; `.findings` has all."] * bool(more)
    )


def summary_html(summary: Record) -> str:
    hazards = [f"{times:,} x {kind}: {meaning}" for kind, times, meaning in wording.hazard_lines(summary)]
    return cell(
        banner(summary["verdict"].upper(), _VERDICTS[summary["verdict"]], wording.headline(summary)),
        findings_html(summary["findings"]),
        bullet_list("Not observed", wording.unobserved(summary)),
        bullet_list("Hazards, which do not change the verdict", hazards),
        paragraphs([terminal.last_line(summary)]),
    )
