"""The requests in JSON as gateways and log services export it: in envelopes, in pages, as spans, or inside strings."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from kvforensics.errors import BadInput
from kvforensics.gateway.columns import count_known_headers, is_known, normalize

Row = dict[str, str | None]

_MAX_DEPTH = 100
_ENVELOPE_KEYS = ("data", "result", "results", "items", "logs", "records", "rows", "events", "entries", "hits")
_SPAN_KEYS = ("resourceSpans", "scopeSpans", "spans", "resourceLogs", "scopeLogs", "logRecords")
_SHARED_BY_ROWS = ("resource.", "stream.")  # OpenTelemetry's attributes, and Loki's labels
_TOTALS = ("total", "total_count", "result_info.total_count", "hits.total.value", "meta.totalItems")
# A client's text may be JSON too, and must never be read as the log's own fields.
_TEXT_FIELDS = ("prompt", "messages", "content", "input", "output", "completion", "text", "query", "body", "request")
# Numbers stay text, so that a numeric id keeps every digit.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)


def may_hold_fields(header: str) -> bool:
    """Whether JSON in this column's strings is to be read as further columns."""
    return not normalize(header.rpartition(".")[2]).endswith(_TEXT_FIELDS)


class JsonRows:
    """Reads the files of one log."""

    def __init__(self, chosen: Mapping[str, str], max_fields: int) -> None:
        self.pages = 0
        self.total = 0  # how many rows the envelopes say that there are, on all pages
        self.dropped_fields = False
        self.damaged_cells: Counter[str] = Counter()  # by header; log services cut long ones short
        self._chosen = chosen
        self._max_fields = max_fields
        self._fields: set[str] = set()

    def in_text(self, text: str) -> Iterator[Row]:
        for document in _documents(text):
            flat, lists = _flatten(document)
            if self._rows_key(flat, lists) is None:
                yield self._within_limit(flat)
                continue
            self.pages += 1
            totals = [int(total) for name in _TOTALS if (total := flat.get(name)) and total.isdecimal()]
            self.total = max([self.total, *totals])
            yield from map(self._within_limit, self._unwrap(document))

    def in_cell(self, header: str, cell: object) -> Row:
        """The fields of the JSON object that a string holds, if it holds one."""
        try:
            value = _DECODER.decode(cell) if isinstance(cell, str) else None
        except (ValueError, RecursionError):
            self.damaged_cells[header] += str(cell).startswith('{"')
            return {}
        return self._within_limit(_flatten(value, f"{header}.")[0]) if isinstance(value, dict) else {}

    def _unwrap(self, record: dict[str, Any]) -> Iterator[Row]:
        flat, lists = _flatten(record)
        if (key := self._rows_key(flat, lists)) is None:
            yield flat
            return
        of_resource = {name: cell for name, cell in flat.items() if name.startswith(_SHARED_BY_ROWS)}
        for inner in lists[key]:
            yield from (of_resource | row for row in self._unwrap(inner))

    def _rows_key(self, flat: Row, lists: dict[str, list[Any]]) -> str | None:
        """The field under which an envelope has its rows. None if the record is a request itself."""
        if not lists:
            return None
        if spans := [key for key in lists if key in _SPAN_KEYS]:
            return spans[0]
        if "values" in lists and any(name.startswith("stream.") for name in flat):
            return "values"
        own = count_known_headers((name for name in flat if name != "status"), self._chosen)
        if own >= 2:
            return None
        if named := [key for key in lists if key.rpartition(".")[2].casefold() in _ENVELOPE_KEYS]:
            return max(named, key=lambda key: len(lists[key]))
        known = {key: count_known_headers(_flatten(rows[0])[0], self._chosen) for key, rows in lists.items() if rows}
        return next((key for key, count in known.items() if count >= 2), None)

    def _within_limit(self, row: Row) -> Row:
        """Metadata may have any number of keys. Past the limit, only those that we need are kept."""
        if row.keys() <= self._fields:
            return row
        for name in row:
            if "." not in name or len(self._fields) < self._max_fields or is_known(name, self._chosen):
                self._fields.add(name)
        kept = {name: cell for name, cell in row.items() if name in self._fields}
        self.dropped_fields |= len(kept) < len(row)
        return kept


def _documents(text: str) -> Iterator[dict[str, Any]]:
    non_blank = re.compile(r"[^\s\ufeff]")
    offset = 0
    while start := non_blank.search(text, offset):
        try:
            value, offset = _DECODER.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            line = text.count("\n", 0, start.start()) + 1
            where = f" on line {error.lineno:,}" if error.lineno != line else ""
            raise BadInput(f"line {line:,} is not a JSON object ({error.msg!r}{where}); mend or remove it") from None
        except RecursionError:
            value = None
        for document in value if isinstance(value, list) else [value]:
            if not isinstance(document, dict):
                line = text.count("\n", 0, start.start()) + 1
                raise BadInput(f"line {line:,} is not a JSON object; mend or remove it")
            yield document


def _flatten(record: dict[str, Any], prefix: str = "") -> tuple[Row, dict[str, list[Any]]]:
    """Its fields as text, and those of them that are lists of objects."""
    if prefix.count(".") > _MAX_DEPTH:
        raise BadInput(f"its fields are nested over {_MAX_DEPTH} deep; export only those of a request")
    flat: Row = {}
    lists: dict[str, list[Any]] = {}
    for key, value in record.items():
        name = _escape_surrogates(prefix + key)
        if isinstance(value, str):
            flat[name] = _escape_surrogates(value)
        elif isinstance(value, dict) or _is_attributes(value):
            fields, inner = (value, f"{name}.") if isinstance(value, dict) else (_attributes(value), prefix)
            inner_flat, inner_lists = _flatten(fields, inner)
            flat |= inner_flat
            lists |= inner_lists
        else:
            flat[name] = None if value is None else json.dumps(value)
            if isinstance(value, list) and None not in (records := list(map(_as_record, value))):
                lists[name] = records
    return flat, lists


def _as_record(item: Any) -> dict[str, Any] | None:
    match item:
        case dict():
            return item
        case [str(nanoseconds), str(line), *_] if len(nanoseconds) == 19 and nanoseconds.isdecimal():  # Loki
            return {"timestamp": nanoseconds, "line": line}
        case [_, *_] if all(isinstance(pair, dict) and pair.keys() == {"field", "value"} for pair in item):
            return {str(pair["field"]): pair["value"] for pair in item}  # CloudWatch Logs Insights
    return None


def _is_attributes(value: Any) -> bool:
    """OpenTelemetry and Jaeger list a span's fields as pairs."""
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(each, dict) and isinstance(each.get("key"), str) and "value" in each for each in value)


def _attributes(pairs: list[dict[str, Any]]) -> dict[str, Any]:
    """OpenTelemetry wraps each value in its type, as in {"intValue": "12"}."""
    fields = {}
    for pair in pairs:
        value = pair["value"]
        is_wrapped = isinstance(value, dict) and len(value) == 1 and next(iter(value)).endswith("Value")
        fields[pair["key"]] = next(iter(value.values())) if is_wrapped else value
    return fields


def _escape_surrogates(text: str) -> str:
    """JSON can spell half a surrogate pair, which UTF-8 cannot hold."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()
