"""Results as HTML, for a notebook's cell. Colours other than a verdict's are the theme's own."""

import html
from collections.abc import Iterable

from kvforensics.analysis.results import Finding, Summary
from kvforensics.analysis.views import guard, wording
from kvforensics.text import counted, printable

BAD = "#b3261e"
DOUBT = "#8a5a00"
GOOD = "#1b6b3a"
PLAIN = "#555f6b"
VERDICT_COLOURS = {"leak": BAD, "corrupt": BAD, "inconclusive": DOUBT, "clean": GOOD}
_EXPANDED_FINDINGS = 3
_CELL = "text-align:left;vertical-align:top"
_STYLES = {"td": _CELL, "th": f"{_CELL};overflow-wrap:normal"}  # a name may break anywhere, and a heading may not


def _escape(value: object) -> str:
    return html.escape(printable(value))


def cell(*blocks: str) -> str:
    # Without these classes, Jupyter would typeset a name such as $x^$.
    return f'<div class="tex2jax_ignore mathjax_ignore" style="overflow-wrap:anywhere">{"".join(blocks)}</div>'


def banner(label: str, colour: str, words: str) -> str:
    badge = f"background:{colour};color:#fff;padding:.15em .6em;border-radius:.25em;margin-right:.6em"
    return f'<p style="font-size:1.15em;margin:.6em 0"><b style="{badge}">{_escape(label)}</b> {_escape(words)}</p>'


def paragraphs(lines: Iterable[str]) -> str:
    return "".join(f'<p style="margin:.35em 0">{_escape(line)}</p>' for line in lines)


def bullet_list(title: str, lines: list[str]) -> str:
    items = "".join(f"<li>{_escape(line)}</li>" for line in lines)
    return f'<p style="margin:.6em 0 .2em"><b>{_escape(title)}</b></p><ul>{items}</ul>' if lines else ""


def quoted(text: str) -> str:
    lines = "\n".join(map(_escape, text.split("\n")))
    return (
        f'<pre style="white-space:pre-wrap;border-left:3px solid {PLAIN};padding:.4em .8em;margin:.5em 0">{lines}</pre>'
    )


def table(rows: Iterable[Iterable[str]], heads: Iterable[str] = ()) -> str:
    head = _cells("th", heads)
    body = "".join(f"<tr>{_cells('td', row)}</tr>" for row in rows)
    head = f"<thead><tr>{head}</tr></thead>" if head else ""
    return f'<table style="margin:.5em 0;table-layout:auto">{head}<tbody>{body}</tbody></table>' if body else ""


def _cells(tag: str, texts: Iterable[str]) -> str:
    return "".join(f'<{tag} style="{_STYLES[tag]}">{_escape(text)}</{tag}>' for text in texts)


def _finding(finding: Finding, expanded: bool) -> str:
    text = wording.finding_text(finding)
    below = [*text.remarks, text.advice]
    if text.events_left_out:
        below.insert(0, f"And {counted(text.events_left_out, 'more event')}; `.witness` has all.")
    return (
        f'<details{" open" if expanded else ""} style="border-left:3px solid {BAD};padding:.1em .8em;margin:.7em 0">'
        f'<summary style="cursor:pointer"><b>{text.id}</b> {_escape(text.what_happened)}</summary>'
        + paragraphs([f"A {text.title}, in pool {text.pools}."])
        + table((row.when, row.what) for row in text.witness)
        + paragraphs(below)
        + "</details>"
    )


def findings_html(findings: list[Finding]) -> str:
    shown = findings[: wording.MAX_FINDINGS]
    blocks = [_finding(finding, index < _EXPANDED_FINDINGS) for index, finding in enumerate(shown)]
    if more := len(findings) - len(shown):
        blocks.append(paragraphs([f"And {counted(more, 'more finding')}; `.findings` has all."]))
    return "".join(blocks)


def summary_html(summary: Summary) -> str:
    return cell(
        banner(summary.verdict.upper(), VERDICT_COLOURS[summary.verdict], wording.headline(summary)),
        findings_html(summary.findings),
        bullet_list(guard.HEADING, guard.lines(summary)),
        bullet_list("Not observed", wording.unobserved(summary)),
        bullet_list(wording.HAZARDS_HEADING, list(map(str, wording.hazard_lines(summary)))),
        paragraphs([wording.closing_line(summary)]),
    )
