"""A request's start and end, from a log that has one of them and a duration."""

import re
from collections.abc import Mapping

import pandas as pd

from kvforensics.gateway import values
from kvforensics.gateway.columns import DURATION_NAMES, normalize, quote_all

_SECONDS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
_UNITS = {"sec": "s", "secs": "s", "seconds": "s", "millis": "ms", "milliseconds": "ms", "micros": "us", "nanos": "ns"}
_DURATION = re.compile(
    r"(?:request|total|e2e|response|httprequest)?(?:duration|latency|elapsed|elapsedtime|responsetime)"
    rf"(?:in)?({'|'.join([*_SECONDS, *_UNITS])})?"
)
_NAMED_UNITS = {"requesttime": "s", "rt": "s", "latenciesrequest": "ms"}  # nginx's, and Kong's
# A plain `duration` has another unit in each product, which one of its other fields shows.
_UNIT_BESIDE = {
    "responseflags": "ms",  # Envoy and Istio
    "customcost": "ms",  # Cloudflare AI Gateway
    "operationname": "us",  # Jaeger
    "originduration": "ns",  # Traefik
}
_WRITTEN_UNIT = rf"(?<=[\d.]) ?({'|'.join(_SECONDS)})$"
_WRITTEN_AT_THE_END = ("timelocal", "timeiso8601")  # by nginx


def is_end(header: str) -> bool:
    return normalize(header).endswith(_WRITTEN_AT_THE_END)


def find_durations(table: pd.DataFrame, chosen: Mapping[str, str], notes: list[str]) -> pd.Series | None:
    """None unless their unit is known: too short a duration would put tenants out of reach."""
    for name in DURATION_NAMES:
        if name in chosen:
            return _parse(table[chosen[name]], name.removeprefix("duration_"))
    units = {header: unit for header in table.columns if (unit := _unit(table, header)) is not None}
    parsed = [_parse(table[header], unit) for header, unit in units.items()]
    if usable := [durations for durations in parsed if durations.notna().any()]:
        longest: pd.Series = pd.concat(usable, axis=1).max(axis=1)  # the others are parts of it
        return longest
    if units:
        notes.append(
            f"the unit of {quote_all(list(units))} is not known; give --column duration_ms=HEADER or duration_s"
        )
    return None


def _unit(table: pd.DataFrame, header: str) -> str | None:
    """None if the column is no duration, and empty if its header does not tell the unit."""
    outer, _, field = header.rpartition(".")
    if unit := _NAMED_UNITS.get(normalize(header)) or _NAMED_UNITS.get(normalize(field)):
        return unit
    if not (match := _DURATION.fullmatch(normalize(field))):
        return None
    if match[1]:
        return _UNITS.get(match[1], match[1])
    beside = {normalize(other.removeprefix(outer)) for other in table.columns}
    return next((unit for name, unit in _UNIT_BESIDE.items() if name in beside), "")


def _parse(cells: pd.Series, unit: str) -> pd.Series:
    """A cell's own unit, as in `1.5s`, comes first. What cannot be read is left empty."""
    text = values.non_empty(cells).astype("string[python]")  # Arrow's regular expressions cannot look behind
    scale = text.str.extract(_WRITTEN_UNIT)[0].fillna(unit).map(_SECONDS).astype(float)
    numbers = text.str.replace(_WRITTEN_UNIT, "", regex=True)
    seconds = values.parse_numbers(numbers) * scale
    plausible = seconds[seconds.between(0, 365 * 86400)]
    return pd.to_timedelta(plausible, unit="s").dt.round("us").astype("timedelta64[us]").reindex(cells.index)
