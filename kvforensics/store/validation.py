"""Checks on events read from a file that need no context. The checker rejects events that contradict earlier ones."""

import functools
import json
from typing import Any

import numpy as np

from kvforensics.events.model import MAX_SLOTS, Kind
from kvforensics.events.runs import Array

POOL_EXTENT_FACTOR = 8  # a pool may be this many times larger than the extent that other events may have
_LAST_TIME = 7.3e9  # the year 2200
_KNOWN = np.isin(np.arange(256), list(Kind))
_POSITIONED = np.isin(
    np.arange(256), [Kind.TOKENS, Kind.WRITE, Kind.TABLE, Kind.READ, Kind.SEND, Kind.RECEIVE, Kind.REGAINED, Kind.SAVED]
)
_WITH_LENGTH = np.isin(np.arange(256), [Kind.CARRIED, Kind.PARCEL, Kind.DECODE])
_DECODE_COLUMNS = 3  # request, position and first position come first

_END = int(Kind.END)
_SOURCE = int(Kind.SOURCE)
_MAX_CACHED_BYTES = 64

_NUMBER = (int, float)
_TYPES: dict[str, Any] = {
    **dict.fromkeys(("name", "client_id", "tenant", "salt", "transfer", "why", "kind", "status", "engine"), str),
    **dict.fromkeys(("key", "run", "server", "dtype", "gpu", "uuid", "parent", "sampler", "driver", "error"), str),
    **dict.fromkeys(("slots", "page", "usable_slots", "context_length", "segment", "rank", "ranks"), int),
    **dict.fromkeys(
        ("position", "receivers", "vouched", "parts", "receipts", "first", "stop", "row", "dirty_from"), int
    ),
    **dict.fromkeys(("memory_used", "memory_total", "ecc_corrected", "ecc_uncorrected"), int),
    **dict.fromkeys(("processes", "other_processes"), int),
    **dict.fromkeys(("shape", "position_shard", "other_pids", "devices"), list),
    **dict.fromkeys(("began", "since", "until"), _NUMBER),
    **dict.fromkeys(("number", "event", "severity", "dropped", "across_tenants"), int),
    **dict.fromkeys(("previous_run", "same_key_as", "cause", "response", "reason", "process", "store"), str),
    **dict.fromkeys(("roles", "moments", "worst", "senders", "aliases"), list),
    **dict.fromkeys(("outcome", "guard"), str),
    "contained": bool,
}
_ITEM_TYPES = {
    "shape": int,
    "position_shard": int,
    "other_pids": int,
    "devices": dict,
    "senders": dict,
    "roles": str,
    "aliases": str,
    "moments": int,
    "worst": int,
}
_REQUIRED: dict[int, tuple[str, ...]] = {
    Kind.POOL: ("name", "slots", "page"),
    **dict.fromkeys((Kind.REQUEST, Kind.LABEL), ("name",)),
    **dict.fromkeys((Kind.SEND, Kind.RECEIVE, Kind.TRANSFER_START, Kind.TRANSFER_END, Kind.PARCEL), ("transfer",)),
    Kind.SAVED: ("transfer",),
    Kind.END: ("status",),
    Kind.OUTPUT: ("outcome", "reason"),
    Kind.GAP: ("why",),
    Kind.HAZARD: ("kind",),
    Kind.FINDING: ("kind", "cause", "roles", "moments"),
}
_NEEDS_INFO = np.isin(np.arange(256), list(_REQUIRED))


class ExtentTooLarge(ValueError):
    """An event has more slots or positions than a file of this size can plausibly hold."""


def check_rows(rows: Array, bounds: Array, max_extent: int) -> None:
    """`bounds` has each heap's end before the first row, and after each."""
    kinds = rows["kind"]
    if not _KNOWN[kinds].all():
        raise ValueError("an event is of no known kind")
    if not ((rows["time"] >= 0) & (rows["time"] < _LAST_TIME) & (rows["step"] >= 0)).all():
        raise ValueError("an event has an impossible time or step")
    if max(rows[name].max() for name in ("request", "pool", "source")) >= 2**31:
        raise ValueError("an event has an impossible request, pool or source")
    if (_NEEDS_INFO[kinds] & (bounds[1:, -1] == bounds[:-1, -1])).any():
        raise ValueError("an event lacks its description")
    lengths = np.where(_WITH_LENGTH[kinds], rows["stop"], 0)
    farthest = np.where(_POSITIONED[kinds], np.maximum(rows["at"], rows["stop"]), lengths)
    if max(farthest.max(), np.diff(bounds[:, :3], axis=0).max() // 8) > max_extent:
        raise ExtentTooLarge(f"has an event that reaches past {max_extent:,} positions")


def check_runs(rows: Array, runs: Array, bounds: Array, max_extent: int) -> None:
    """`runs` has alternating starts and stops, and `bounds` counts both."""
    lengths = runs[1::2] - runs[::2]
    if lengths.min(initial=1) < 1:
        raise ValueError("a run of slots ends before it starts")
    if lengths.sum() > max_extent:
        slots = np.diff(np.append(0, lengths.cumsum())[bounds // 2])
        # A runtime may well clear, warm up or unmap a whole pool, and that is cheap to follow.
        blanking = (rows["kind"] == Kind.SCRUB) | ((rows["kind"] == Kind.WRITE) & (rows["request"] == 0))
        blanking |= (rows["kind"] == Kind.OVERLAY) & (rows["ref"] == 0)
        if (slots // np.where(blanking, POOL_EXTENT_FACTOR, 1)).max() > max_extent:
            raise ExtentTooLarge(f"has an event on more than {max_extent:,} slots")


def check_numbers(rows: Array, numbers: Array, bounds: Array, max_extent: int) -> None:
    [steps] = (rows["kind"] == Kind.DECODE).nonzero()
    starts = bounds[steps]
    sizes = rows["stop"][steps].astype(np.int64) * _DECODE_COLUMNS
    if not sizes.all() or (starts + sizes > bounds[steps + 1]).any():
        raise ValueError("a decode step lacks its requests")
    if len(steps):
        # As unsigned numbers, the negative ones are large.
        edges = np.column_stack([starts + sizes // _DECODE_COLUMNS, starts + sizes]).ravel()
        if np.maximum.reduceat(numbers[: edges[-1]].view(np.uint64), edges[:-1])[::2].max() > max_extent:
            raise ExtentTooLarge(f"has an event that reaches past {max_extent:,} positions")
    for index in np.flatnonzero(np.isin(rows["kind"], (Kind.COPY, Kind.OVERLAY))).tolist():
        sources = numbers[bounds[index] : bounds[index + 1]]
        if len(sources) % 2 or sources.view(np.uint64).max(initial=0) > MAX_SLOTS:
            raise ValueError("a copy comes from slots outside any pool")
        check_runs(rows[index : index + 1], sources, np.array([0, len(sources)]), max_extent)


def parse_info(kind: int, text: bytes) -> dict[str, Any]:
    # Every request has an END, and they have few texts between them.
    if kind == _END and len(text) <= _MAX_CACHED_BYTES:
        return dict(_parse_cached(kind, text))
    return _parse(kind, text)


def _parse(kind: int, text: bytes) -> dict[str, Any]:
    try:
        values = json.loads(text.decode(errors="surrogatepass"))
        if b"\\ud" in text:  # a client can put half a surrogate pair in its id, which no table or file could hold
            values = json.loads(json.dumps(values, ensure_ascii=False).encode(errors="replace"))
    except (ValueError, RecursionError):
        values = None
    if not isinstance(values, dict) or not _well_typed(values):
        raise ValueError("an event's description is not of the right form")
    required = ("ranks", "server") if kind == _SOURCE and "server" in values else _REQUIRED.get(kind, ())
    if None in map(values.get, required):
        raise ValueError("an event's description is incomplete")
    return values


_parse_cached = functools.lru_cache(64)(_parse)


def _well_typed(values: dict[str, Any]) -> bool:
    for key, value in values.items():
        wanted = _TYPES.get(key)
        if value is None or wanted is None or wanted is type(value) is str:
            continue
        if not isinstance(value, wanted) or (isinstance(value, _NUMBER) and not abs(value) < 2**63):
            return False
        if wanted is list and not all(isinstance(item, _ITEM_TYPES[key]) for item in value):
            return False
        if wanted is list and _ITEM_TYPES[key] is dict and not all(map(_well_typed, value)):
            return False
    return True
