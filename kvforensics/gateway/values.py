"""Counts and times, as logs and spreadsheets spell them."""

import re
import time
import warnings
from datetime import datetime
from typing import Final, NamedTuple
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import pandas as pd

from kvforensics.errors import BadInput

_EMPTY_CELLS = ["", "-", "na", "n/a", "#n/a", "nan", "nat", "none", "null", "\\n"]
_WITH_THOUSANDS = (
    r"[1-9]\d{0,2}(?:(?:,\d{2,3})*,\d{3}(?:\.0+)?|(?:\.\d{3})+(?:,0+)?|(?:[ '\x{a0}\x{202f}\x{2019}]\d{3})+(?:[.,]0+)?)"
)
_NUMERIC_DATE = r"^(\d{1,2})[./-] ?(\d{1,2})[./-] ?(\d{4}|\d{2})\b,?"
_WITH_ZONE = r":\d\d(?:[.,]\d+)? ?(?:[AaPp][Mm] ?)?(?:Z|[+-]\d\d(?::?\d\d)?)$"
_DATE_WORDS = r"(?i)\b(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec|mon|tue|wed|thu|fri|sat|sun)[a-z]*|[ap]m\b"
_HAS_YEAR = r"^\d{4}[./-]\d\d?[./-]\d|^\d{8}|[A-Za-z]{3}.*\b\d{4}\b"
_HAS_DAY = r"(?:^|[^\d:])\d\d?(?:[^\d:]|$)|^\d{8}"
_UTC: Final = "datetime64[us, UTC]"
DATE_ORDERS = ("dmy", "mdy")


def non_empty(cells: pd.Series) -> pd.Series:
    text = cells.dropna().astype("string[pyarrow]").str.strip()
    return text[~text.str.lower().isin(_EMPTY_CELLS)]


def _refuse_any(bad: pd.Series, why: str) -> None:
    if len(bad):
        raise BadInput(f"row {bad.index[0] + 1:,} of column {bad.name!r} holds {bad.iloc[0][:40]!r}, {why}")


def parse_numbers(text: pd.Series) -> pd.Series:
    """Cells that are not plain numbers become NaN."""
    return text.where(text.str.fullmatch(r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?")).astype(float)


def parse_counts(cells: pd.Series) -> pd.Series:
    """A count is whole, so `1.234` is 1234. Logs write -1 for a count that they do not know."""
    text = non_empty(cells)
    if text.str.fullmatch(r"\d+[.,]000").all() or text.str.fullmatch(r"(?:0|\d{4,})[.,]000").any():
        _refuse_any(
            text[text.str.fullmatch(_WITH_THOUSANDS)], "which may be thousands or decimals; save it as plain digits"
        )
    grouped = text.str.fullmatch(_WITH_THOUSANDS)
    digits = text.str.replace(r"[.,]0{1,2}$", "", regex=True)
    values = parse_numbers(digits.mask(grouped, digits[grouped].str.replace(r"\D", "", regex=True)))
    _refuse_any(text[~((values % 1 == 0) & values.between(-1, 2**53))], "which is no count of tokens; mend or empty it")
    return values[values >= 0].astype("Int64").reindex(cells.index)


def zone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError) as error:
        raise BadInput(f"{name!r} is no time zone; give a name such as UTC or Europe/Berlin") from error


class Times(NamedTuple):
    utc: pd.Series
    zoneless: pd.Index  # the rows for which no zone is known, and that were taken as UTC


def parse_times(
    cells: pd.Series, notes: list[str], time_zone: str | None = None, date_order: str | None = None
) -> Times:
    """What else was assumed is added to `notes`."""
    text = non_empty(cells)
    # What Go, Unix and SQL write for a time that was never set.
    text = text[~text.str.match(r"0(?:\.0+)?$|000[01]-0[01]-0[01]|1970-01-01|9999-12-31")]
    numbers = parse_numbers(text.str.replace(",", "."))
    # From 2001 on, Unix time in seconds, milliseconds, microseconds and nanoseconds has 10, 13, 16 and 19 digits.
    parts = [
        pd.to_datetime((numbers[numbers.between(1e9 * unit, 4e9 * unit)] * (1e6 / unit)).round(), unit="us", utc=True)
        for unit in (1, 1e3, 1e6, 1e9)
    ]
    serial = numbers[numbers.between(36_526, 73_051)]  # a spreadsheet's days, from 2000 to 2100
    if len(serial):
        notes.append(f"the numbers in column {cells.name!r} were taken for a spreadsheet's dates")
    written = text[numbers.isna() | text.str.fullmatch(r"20\d{6}(?:\d{6})?")]
    written = _put_year_first(_normalize_times(written), notes, date_order)
    zoned = written.str.contains(_WITH_ZONE)
    parts.append(_to_datetime(written[zoned]))
    days = pd.to_datetime(serial, unit="D", origin="1899-12-30", utc=True).dt.round("ms")
    local = pd.concat([_to_datetime(written[~zoned]), days.astype(_UTC)]).dropna().dt.tz_localize(None)
    localized = local.dt.tz_localize(zone(time_zone or "UTC"), ambiguous="NaT", nonexistent="NaT").dt.tz_convert("UTC")
    _refuse_any(
        text[localized.index[localized.isna()]], "which a change of clocks repeats or skips; export the times in UTC"
    )
    times: pd.Series = pd.concat([part.astype(_UTC) for part in (*parts, localized)]).reindex(text.index)
    implausible = ~times.dt.year.between(2000, 2100)
    _refuse_any(text[implausible], "which is no date and time with a known zone; use ISO 8601 or Unix time")
    knows_zone = time_zone is not None or "utc" in str(cells.name).lower()
    return Times(times.reindex(cells.index), local.index[:0] if knows_zone else local.index)


def seconds(times: pd.Series) -> pd.Series:
    """Unix time, or NaN."""
    return (times - pd.Timestamp(0, tz="UTC")).dt.total_seconds()


def moment(typed: str, time_zone: str | None) -> float:
    """A time that a user gave, as Unix time."""
    try:
        times = parse_times(pd.Series([typed], dtype="string[pyarrow]"), [], time_zone)
        return float(seconds(times.utc).dropna().iloc[0])
    except (BadInput, IndexError):
        raise BadInput(f"cannot tell what time {typed!r} is; write it like 2026-08-27T14:02:07Z") from None


def _normalize_times(text: pd.Series) -> pd.Series:
    """Rewrite what pandas rejects or misreads. It takes GMT+2 for two hours behind UTC, for example."""
    if text.str.fullmatch(r"\d{4}-\d\d-\d\d[T ][\d:.]+(?:Z|[+-][\d:]+)?").all():
        return text
    for old, new in (
        (r"[\s\x{a0}\x{202f}]+", " "),
        (r"^\[(.*)\]$", r"\1"),
        (r"(/\d{4}):", r"\1 "),  # Common Log Format
        (r"(:\d\d),(\d)", r"\1.\2"),
        (r"(?i)(\d)t(\d)", r"\1T\2"),
        (r"(?i) ?(?:UTC|GMT)([+-])(\d)(:\d\d)?$", r"\10\2\3"),
        (r"(?i)(?:UTC|GMT)([+-])", r"\1"),
        (r"(?i)([+-]\d\d:?\d\d) (?:[a-z]{3,5}|\(.*\))$", r"\1"),
        (r"(?i) ?(?:UTC|GMT|Z)$", "Z"),
    ):
        text = text.str.replace(old, new, regex=True)
    return text


def _put_year_first(text: pd.Series, notes: list[str], order: str | None) -> pd.Series:
    """Rewrite dates like 27/08/2026 as ISO. The column has one order, so a single day past the 12th settles it."""
    numeric = text[text.str.contains(_NUMERIC_DATE.replace("(", "(?:"))]
    if numeric.empty:
        return text
    first, second, year = (numeric.str.replace(_NUMERIC_DATE + ".*", rf"\{group}", regex=True) for group in (1, 2, 3))
    if order is None:
        day_first = (first.astype(int) > 12).any()
        month_first = (second.astype(int) > 12).any()
        if day_first == month_first:
            differ = first.astype(int) != second.astype(int)
            _refuse_any(numeric[differ], "whose day and month could be either way round; give --date-order dmy or mdy")
        order = "dmy" if day_first else "mdy"
    if (year.str.len() == 2).any():
        notes.append(f"dates in column {text.name!r} were taken to end with the year")
    day, month = (first, second) if order == "dmy" else (second, first)
    date = year.mask(year.str.len() == 2, "20" + year) + "-" + month.str.zfill(2) + "-" + day.str.zfill(2)
    return text.mask(text.index.isin(numeric.index), date + numeric.str.replace(_NUMERIC_DATE, "", regex=True))


def _to_datetime(text: pd.Series) -> pd.Series:
    """Leaves out, or gives NaT for, what pandas would have to guess: a missing year or day, or a zone such as CST."""
    text = text[text.str.contains(_HAS_YEAR)]
    times = pd.to_datetime(text, format="ISO8601", utc=True, errors="coerce").astype(_UTC)
    rest = text[times.isna() & text.str.contains(_HAS_DAY)]
    rest = rest[~rest.str.replace(_DATE_WORDS, "", regex=True).str.contains("[A-Za-z]{3}")]
    with warnings.catch_warnings(action="ignore"):
        # With no format, pandas infers one from the first cell, which is fast. "mixed" parses cell by cell.
        for time_format in (None, "mixed"):
            times = times.fillna(pd.to_datetime(rest, format=time_format, utc=True, errors="coerce").astype(_UTC))
            rest = rest[times[rest.index].isna()]
    return times


def moment_or_ago(given: str | float | datetime) -> float:
    """Like `moment`, but also takes Unix time, a datetime, or an age such as `10m`."""
    if isinstance(given, str) and (ago := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhd])", given)):
        return time.time() - float(ago[1]) * {"s": 1, "m": 60, "h": 3600, "d": 86400}[ago[2]]
    return float(given) if isinstance(given, int | float) else moment(str(given), None)
