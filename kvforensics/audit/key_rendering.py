"""The cache-key tests' results, for the terminal and for the audit's page."""

from collections import Counter, defaultdict

from kvforensics.audit.cache_keys import judging, screening
from kvforensics.audit.results import AuditResult
from kvforensics.report import document as doc
from kvforensics.text import counted

_NOT_MEASURED = "not measured"
_PROBLEMS = {judging.LEAK: "is left out", judging.IGNORED: "does not keep requests apart"}


def summary_lines(result: AuditResult) -> list[str]:
    """Each problem, and then how much was tested."""
    endpoints = defaultdict(list)
    for row in result.cache_keys:
        for tier, cell in row.tiers.items():
            if cell in _PROBLEMS:
                endpoints[f"{row.field} {_PROBLEMS[cell]}, at the {tier}"].append(row.endpoint)
    lines = [f"{problem} ({', '.join(names)})" for problem, names in endpoints.items()]
    for tier in result.tiers if result.cache_keys else ():
        cells = Counter(row.tiers.get(tier, _NOT_MEASURED) for row in result.cache_keys)
        lines.append(f"{tier}: {', '.join(f'{count} {cell}' for cell, count in cells.items())}")
    if effects := Counter(each.effect for each in result.fields):
        counts = "; ".join(f"{effect}: {count}" for effect, count in effects.most_common())
        lines.append(f"{counted(len(result.fields), 'field')} from the schema. {counts[0].upper()}{counts[1:]}")
    return lines


def ignored_salts(result: AuditResult) -> list[str]:
    rows = [row for row in result.cache_keys if judging.IGNORED in row.tiers.values()]
    return [f"{row.field} {_PROBLEMS[judging.IGNORED]} ({row.endpoint})" for row in rows]


def _key_table(result: AuditResult) -> list[doc.Block]:
    def cell(text: str) -> doc.Line:
        return doc.Strong(text) if text in _PROBLEMS else text

    rows: list[list[doc.Line]] = [
        [doc.Code(row.field), row.endpoint, *(cell(row.tiers.get(tier, _NOT_MEASURED)) for tier in result.tiers)]
        for row in result.cache_keys
    ]
    heads = ["Field", "Endpoint", *map(str.capitalize, result.tiers)]
    intro = (
        "Requests that differed in one field. A cell is ok if none was given another's KV, although that tier then "
        "served a repeated request. A salt is ignored if a request hit KV that was computed under another."
    )
    return [doc.Paragraph(intro), doc.Table(heads, rows, "w" * len(heads))]


def _field_table(result: AuditResult) -> list[doc.Block]:
    names = defaultdict(list)
    for each in result.fields:
        names[each.endpoint, each.effect].append(each.field)
    rows: list[list[doc.Line]] = [[endpoint, effect, ", ".join(fields)] for (endpoint, effect), fields in names.items()]
    intro = (
        f"Each field in the server's schema was set to one value. A field is {screening.NOT_SENT} if the schema "
        "suggests no value, if it could name a host, a file or code, or if the time ran out."
    )
    return [doc.Paragraph(intro), doc.Table(["Endpoint", "Result", "Fields"], rows, "wtt")]


def sections(result: AuditResult) -> list[doc.DocumentSection]:
    return [
        *([doc.DocumentSection("Cache keys", _key_table(result))] if result.cache_keys else []),
        *([doc.DocumentSection("Request fields", _field_table(result))] if result.fields else []),
    ]
