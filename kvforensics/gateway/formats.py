"""A log in CSV, JSON, Parquet or nginx's format as a table of text, under its own headers."""

import csv
import gzip
import io
import re
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from kvforensics.errors import BadInput
from kvforensics.gateway import access_log
from kvforensics.gateway.columns import count_known_headers
from kvforensics.gateway.json_rows import JsonRows, may_hold_fields
from kvforensics.text import decode

MAX_BYTES = 2**29
MAX_ROWS = 5_000_000
MAX_COLUMNS = 500
_MAX_TITLE_LINES = 50
_CHUNK_ROWS = 50_000
_SEPARATORS = ",;\t|"
_TOO_LARGE = (
    f"it is over the limit of {MAX_BYTES >> 20} MiB unpacked, {MAX_ROWS:,} rows or {MAX_COLUMNS} columns; "
    "export fewer columns, or one deployment at a time"
)


@dataclass(frozen=True)
class LogTable:
    table: pd.DataFrame
    pages: int  # files or envelopes, which may overlap
    total: int  # how many rows the envelopes say that there are; 0 if they do not


def read_table(path: Path, chosen: Mapping[str, str], notes: list[str]) -> LogTable:
    """Of a file, or of all files in a folder. What was assumed or skipped is added to `notes`."""
    json_rows = JsonRows(chosen, MAX_COLUMNS // 2)
    if path.is_dir():
        tables = _read_folder(path, json_rows, chosen, notes)
    else:
        tables = [_read_file(_read_bytes(path, MAX_BYTES), json_rows, chosen, notes)]
    table = pd.concat(tables, ignore_index=True).astype("string[pyarrow]").replace("", pd.NA)
    table = _with_fields_in_strings(table, json_rows)
    if json_rows.dropped_fields:
        notes.append(f"of the log's nested fields, the first {MAX_COLUMNS // 2} and the known ones were kept")
    for header, count in (+json_rows.damaged_cells).items():
        notes.append(f"cells of column {header!r} whose JSON is damaged or cut short, and gives no fields: {count:,}")
    return LogTable(table, max(len(tables), json_rows.pages), json_rows.total)


def _read_folder(folder: Path, json_rows: JsonRows, chosen: Mapping[str, str], notes: list[str]) -> list[pd.DataFrame]:
    files = sorted(path for path in folder.iterdir() if path.is_file() and not path.name.startswith((".", "_")))
    tables = []
    room = MAX_BYTES
    for path in files:
        try:
            if data := _read_bytes(path, room):  # a log that was just rotated is empty
                room -= len(data)
                tables.append(_read_file(data, json_rows, chosen, notes))
        except BadInput as error:
            raise BadInput(f"in {path.name!r}, {error}") from error
    if not tables:
        raise BadInput("it is a folder with no log in it; give the gateway's request log, or a folder of its pages")
    if sum(map(len, tables)) > MAX_ROWS or len(set().union(*tables)) > MAX_COLUMNS:
        raise BadInput(_TOO_LARGE)
    return tables


def _read_file(data: bytes, json_rows: JsonRows, chosen: Mapping[str, str], notes: list[str]) -> pd.DataFrame:
    """The content decides the format, not the file's name."""
    if data.startswith(b"PAR1") and data.endswith(b"PAR1"):
        return _read_parquet(data)
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x89HDF", b"PAR1")):
        raise BadInput("it is a workbook, an archive, a capture or cut short; give CSV, JSON Lines or whole Parquet")
    text = _decode(data, notes)
    del data
    if not text or text.isspace():
        raise BadInput("it is empty; give the gateway's request log")
    if access_log.is_access_log(text):
        oddities: Counter[str] = Counter()
        table = _to_frame(access_log.rows(text, oddities))
        notes += [f"{what}: {count:,}" for what, count in oddities.items()]
        return table
    # JSON below a few other lines counts as JSON too, so that the error names the first of those lines.
    if re.match(r'\s*(\{|\[\s*[{\]])|([^"\n]*\n){1,5}\s*(\[\s*)?\{\s*"', text):
        return _to_frame(json_rows.in_text(text))
    if text.count("\n") > MAX_ROWS + _MAX_TITLE_LINES:
        raise BadInput(_TOO_LARGE)
    return _read_csv(text, chosen, notes)


def _with_fields_in_strings(table: pd.DataFrame, json_rows: JsonRows) -> pd.DataFrame:
    """Adds `metadata.tenant` for a `metadata` column that holds JSON."""
    parts = [table]
    for header in filter(may_hold_fields, table.columns):
        cells = table[header]
        if cells.str.startswith("{").any():
            fields = _to_frame(json_rows.in_cell(header, cell) for cell in cells).replace("", pd.NA)
            parts.append(_with_fields_in_strings(fields.drop(columns=table.columns, errors="ignore"), json_rows))
    return pd.concat(parts, axis=1)


def _read_bytes(path: Path, max_bytes: int) -> bytes:
    try:
        if path.stat().st_size > max_bytes:
            raise BadInput(_TOO_LARGE)
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
        if data.startswith(b"\x1f\x8b"):
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(max_bytes + 1)
    except (OSError, EOFError, zlib.error) as error:
        why = getattr(error, "strerror", None) or "its gzip data is damaged"
        raise BadInput(f"{why}; give the gateway's request log, as CSV, JSON Lines or Parquet") from error
    if len(data) > max_bytes:
        raise BadInput(_TOO_LARGE)
    return data


def _decode(data: bytes, notes: list[str]) -> str:
    decoded = decode(data)
    if decoded is None:
        raise BadInput("it is not text in a known encoding; save it as UTF-8")
    if decoded.guessed:
        notes.append(f"the log is not UTF-8, and was read as {decoded.encoding}")
    return decoded.text


def _to_frame(rows: Iterator[Any], headers: list[str] | None = None) -> pd.DataFrame:
    """Convert in chunks, so that few cells are Python objects at once."""
    chunks = []
    names = set()
    count = 0
    while chunk := list(islice(rows, _CHUNK_ROWS)):
        names |= set(headers or (key for row in chunk for key in row))
        count += len(chunk)
        if len(names) > MAX_COLUMNS or count > MAX_ROWS:
            raise BadInput(_TOO_LARGE)
        chunks.append(pd.DataFrame(chunk, columns=headers, dtype="string[pyarrow]"))
    return pd.concat(chunks, ignore_index=True) if chunks else pd.DataFrame(columns=headers)


def _find_header(text: str, chosen: Mapping[str, str]) -> tuple[str, int, list[str]]:
    """The separator, line index and cells of the header: the first line with most known names, else the widest."""
    lines = islice(io.StringIO(text[: 2**17], newline=""), _MAX_TITLE_LINES + 1)
    rows = [
        (separator, index, next(csv.reader([line], delimiter=separator)))
        for index, line in enumerate(lines)
        for separator in _SEPARATORS
    ]
    return max(rows, key=lambda row: (count_known_headers(row[2], chosen), sum(map(bool, row[2]))))


def _read_csv(text: str, chosen: Mapping[str, str], notes: list[str]) -> pd.DataFrame:
    """Not pandas.read_csv: it joins rows at a stray quote and hides short rows, or else cannot name the bad line."""
    separator, titles, cells = _find_header(text, chosen)
    lines = io.TextIOWrapper(io.BytesIO(text.encode()), "utf-8", newline="")
    if above := sum(bool(line.strip(f"{separator} \r\n")) for line in islice(lines, titles)):
        notes.append(f"the header is on line {titles + 1}; lines above it that were taken for a title: {above}")
    spaced = all(cell.startswith(" ") for cell in cells[1:])  # "a, b"
    padded = spaced and any(cell.endswith(" ") for cell in cells[:-1])  # "a   | b"
    # A cell may hold a whole prompt.
    csv.field_size_limit(MAX_BYTES)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=spaced, strict=not padded)
    oddities: Counter[str] = Counter()

    def rows(header: list[str]) -> Iterator[list[str]]:
        for row in reader:
            if not "".join(row).strip():
                continue
            if [row[0].removeprefix("\ufeff"), *row[1:]] == header:
                oddities["repeats of the header that were skipped"] += 1
                continue
            if len(row) != len(header):
                if any(row[len(header) :]):
                    raise csv.Error(f"{len(row)} cells under {len(header)} headers")
                if len(row) < len(header):
                    oddities["rows with too few cells, whose last columns were taken as empty"] += 1
                row = (row + [""] * len(header))[: len(header)]
            yield [cell.strip(" ") for cell in row] if padded else row

    try:
        header = next(reader)
        table = _to_frame(rows(header), _unique_headers(header))
    except csv.Error as error:
        line = titles + reader.line_num
        raise BadInput(f"line {line:,} is not CSV ({str(error)!r}); mend its quotes and separators") from error
    notes += [f"{what}: {count:,}" for what, count in oddities.items()]
    return table


def _unique_headers(headers: list[str]) -> list[str]:
    """A repeated header gets an apostrophe. Matching ignores that, so the column is reported as ambiguous."""
    if len(headers) > MAX_COLUMNS:
        raise BadInput(_TOO_LARGE)
    names = [header.strip() for header in headers]
    return [name + "'" * names[:index].count(name) for index, name in enumerate(names)]


def _read_parquet(data: bytes) -> pd.DataFrame:
    try:
        file = pq.ParquetFile(pa.BufferReader(data))
        size = sum(file.metadata.row_group(index).total_byte_size for index in range(file.num_row_groups))
        rows = file.metadata.num_rows
        columns = file.metadata.num_columns
        # A column of one value takes no room until it is read.
        if max(size, 4 * rows * columns) > MAX_BYTES or rows > MAX_ROWS or columns > MAX_COLUMNS:
            raise BadInput(_TOO_LARGE)
        table = file.read()
        while any(pa.types.is_struct(field.type) for field in table.schema):
            table = table.flatten()
        return pd.DataFrame(dict(zip(_unique_headers(table.column_names), map(_as_text, table.columns), strict=True)))
    except (pa.ArrowException, OSError) as error:
        raise BadInput(f"its Parquet data is damaged ({type(error).__name__}); export it again") from error


def _as_text(column: Any) -> Any:
    if pa.types.is_timestamp(column.type) and column.type.tz:
        column = column.cast(pa.timestamp(column.type.unit, "UTC"))
    if pa.types.is_floating(column.type) or pa.types.is_decimal(column.type):
        # pandas saves whole numbers as floats if one is missing, and an id must not become 1.2e+14.
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            column = column.cast(pa.int64())
    if not isinstance(column.type, pa.BaseExtensionType):
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            return pd.array(column.cast(pa.large_string()), dtype="string[pyarrow]")
    # Lists, UUIDs and bytes.
    return pd.array([None if cell is None else str(cell) for cell in column.to_pylist()], dtype="string[pyarrow]")
