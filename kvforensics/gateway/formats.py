"""A CSV, JSON Lines or Parquet file as a table of text, under the file's own headers."""

import csv
import gzip
import io
import json
import re
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import charset_normalizer
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from kvforensics.errors import BadInput
from kvforensics.gateway.columns import recognised

MAX_BYTES, MAX_ROWS, MAX_COLUMNS = 2**29, 5_000_000, 500
_TITLE_ROWS, _MAX_DEPTH, _CHUNK = 50, 100, 50_000
_SEPARATORS = ",;\t|"
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_TOO_LARGE = (
    f"it is over the limit of {MAX_BYTES >> 20} MiB unpacked, {MAX_ROWS:,} rows or {MAX_COLUMNS} columns; "
    "export fewer columns, or one deployment at a time"
)


def read_table(path: Path, chosen: Mapping[str, str], notes: list[str]) -> pd.DataFrame:
    """The content decides the format, not the file's name. What was assumed or skipped is added to `notes`."""
    data = _unpacked(path)
    if data.startswith(b"PAR1") and data.endswith(b"PAR1"):
        return _parquet(data)
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x89HDF", b"PAR1")):
        raise BadInput("it is a workbook, an archive, a capture or cut short; give CSV, JSON Lines or whole Parquet")
    text = _text(data, notes)
    del data
    if not text or text.isspace():
        raise BadInput("it is empty; give the gateway's request log")
    if text.count("\n") > MAX_ROWS + _TITLE_ROWS:
        raise BadInput(_TOO_LARGE)
    # Also below a few lines of something else, which are then refused by their number.
    if re.match(r'\s*(\{|\[\s*\{)|([^"\n]*\n){1,5}\{"', text):
        return _in_chunks(map(_flat, _objects(text)))
    return _csv(text, chosen, notes)


def _unpacked(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise BadInput(_TOO_LARGE)
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if data.startswith(b"\x1f\x8b"):
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        why = getattr(error, "strerror", None) or "its gzip data is damaged"
        raise BadInput(f"{why}; give the gateway's request log, as CSV, JSON Lines or Parquet") from error
    if len(data) > MAX_BYTES:
        raise BadInput(_TOO_LARGE)
    return data


def _text(data: bytes, notes: list[str]) -> str:
    if b"\0" not in data[:100]:
        try:
            return data.decode("utf-8-sig")
        except UnicodeDecodeError:
            pass
    match = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=1).best()
    if match is None or "\0" in (text := str(match)):
        raise BadInput("it is not text in a known encoding; save it as UTF-8")
    if not match.bom:
        notes.append(f"the log is not UTF-8, and was read as {match.encoding}")
    return text.removeprefix("\ufeff")


def _in_chunks(rows: Iterator[Any], headers: list[str] | None = None) -> pd.DataFrame:
    """So that few cells are Python objects at once."""
    chunks, names, count = [], set(), 0
    while chunk := list(islice(rows, _CHUNK)):
        names |= set(headers or (key for row in chunk for key in row))
        count += len(chunk)
        if len(names) > MAX_COLUMNS or count > MAX_ROWS:
            raise BadInput(_TOO_LARGE)
        chunks.append(pd.DataFrame(chunk, columns=headers, dtype="string[pyarrow]"))
    return pd.concat(chunks, ignore_index=True) if chunks else pd.DataFrame(columns=headers)


def _objects(text: str) -> Iterator[dict[str, Any]]:
    # Numbers keep their spelling, as ids must.
    decoder, between = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str), re.compile(r"[^\s\ufeff]")
    at = 0
    while start := between.search(text, at):
        try:
            value, at = decoder.raw_decode(text, start.start())
        except (ValueError, RecursionError):
            value = None
        for each in value if isinstance(value, list) else [value]:
            if not isinstance(each, dict):
                line = text.count("\n", 0, start.start()) + 1
                raise BadInput(f"line {line:,} is not a JSON object; mend or remove it")
            yield each


def _flat(record: dict[str, Any], prefix: str = "") -> dict[str, str | None]:
    flat: dict[str, str | None] = {}
    for key, value in record.items():
        if isinstance(value, dict):
            if prefix.count(".") > _MAX_DEPTH:
                raise BadInput(f"its fields are nested over {_MAX_DEPTH} deep; export only those of a request")
            flat |= _flat(value, f"{prefix}{key}.")
        elif isinstance(value, str):
            flat[_storable(prefix + key)] = _storable(value)
        else:
            flat[_storable(prefix + key)] = None if value is None else json.dumps(value)
    return flat


def _storable(text: str) -> str:
    """JSON can spell half a surrogate pair, which UTF-8 cannot hold."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def _header(text: str, chosen: Mapping[str, str]) -> tuple[str, int, list[str]]:
    """The separator, the header's line and its cells: the top line with most known names, else the widest."""
    lines = islice(io.StringIO(text[: 2**17], newline=""), _TITLE_ROWS + 1)
    rows = [
        (separator, index, next(csv.reader([line], delimiter=separator)))
        for index, line in enumerate(lines)
        for separator in _SEPARATORS
    ]
    return max(rows, key=lambda row: (recognised(row[2], chosen), sum(map(bool, row[2]))))


def _csv(text: str, chosen: Mapping[str, str], notes: list[str]) -> pd.DataFrame:
    separator, titles, cells = _header(text, chosen)
    lines = io.TextIOWrapper(io.BytesIO(text.encode()), "utf-8", newline="")
    if above := sum(bool(line.strip(f"{separator} \r\n")) for line in islice(lines, titles)):
        notes.append(f"the header is on line {titles + 1}; lines above it that were taken for a title: {above}")
    spaced = all(cell.startswith(" ") for cell in cells[1:])
    padded = any(cell.endswith(" ") for cell in cells[:-1]) and spaced
    # A cell may hold a whole prompt.
    csv.field_size_limit(MAX_BYTES)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=spaced, strict=not padded)
    odd: Counter[str] = Counter()

    def rows(header: list[str]) -> Iterator[list[str]]:
        for row in reader:
            if not "".join(row).strip():
                continue
            if [row[0].removeprefix("\ufeff"), *row[1:]] == header:
                odd["repeats of the header that were skipped"] += 1
                continue
            if len(row) != len(header):
                if any(row[len(header) :]):
                    raise csv.Error(f"{len(row)} cells under {len(header)} headers")
                odd["rows with too few cells, whose last columns were taken as empty"] += len(row) < len(header)
                row = (row + [""] * len(header))[: len(header)]
            yield [cell.strip(" ") for cell in row] if padded else row

    try:
        header = next(reader)
        table = _in_chunks(rows(header), _distinct(header))
    except csv.Error as error:
        line = titles + reader.line_num
        raise BadInput(f"line {line:,} is not CSV ({str(error)!r}); mend its quotes and separators") from error
    notes += [f"{what}: {count:,}" for what, count in odd.items() if count]
    return table


def _distinct(headers: list[str]) -> list[str]:
    """A repeated header gains a prime, so that it is still recognised, and is ambiguous."""
    if len(headers) > MAX_COLUMNS:
        raise BadInput(_TOO_LARGE)
    names = [header.strip() for header in headers]
    return [name + "'" * names[:index].count(name) for index, name in enumerate(names)]


def _parquet(data: bytes) -> pd.DataFrame:
    try:
        file = pq.ParquetFile(pa.BufferReader(data))
        size = sum(file.metadata.row_group(index).total_byte_size for index in range(file.num_row_groups))
        rows, columns = file.metadata.num_rows, file.metadata.num_columns
        # A column of one value takes no room until it is read.
        if max(size, 4 * rows * columns) > MAX_BYTES or rows > MAX_ROWS or columns > MAX_COLUMNS:
            raise BadInput(_TOO_LARGE)
        table = file.read()
        while any(pa.types.is_struct(field.type) for field in table.schema):
            table = table.flatten()
        return pd.DataFrame(dict(zip(_distinct(table.column_names), map(_as_text, table.columns), strict=True)))
    except (pa.ArrowException, OSError) as error:
        raise BadInput(f"its Parquet data is damaged ({type(error).__name__}); export it again") from error


def _as_text(column: Any) -> Any:
    if pa.types.is_timestamp(column.type) and column.type.tz:
        column = column.cast(pa.timestamp(column.type.unit, "UTC"))
    if pa.types.is_floating(column.type) or pa.types.is_decimal(column.type):
        # pandas saves whole numbers as floats if one is missing, and an id must not become 1.2e+14.
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            column = column.cast(pa.int64())
    try:
        if isinstance(column.type, pa.BaseExtensionType):
            raise pa.ArrowNotImplementedError
        return pd.array(column.cast(pa.large_string()), dtype="string[pyarrow]")
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):  # lists, UUIDs and bytes
        return pd.array([None if each is None else str(each) for each in column.to_pylist()], dtype="string[pyarrow]")
