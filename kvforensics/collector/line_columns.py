"""Many lines of an event file at once, parsed by Arrow into columns.

It only picks out the *routine* lines: the well-formed ones of the events that come at every step. `PublicEventParser`
takes all others, so it alone decides what is refused, and with which message.
"""

import contextlib
import itertools
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.json

from kvforensics.events.fields import YEAR_2200
from kvforensics.events.model import MAX_POSITION, Kind
from kvforensics.events.public_events import MAX_ROW
from kvforensics.events.runs import Array

_EXACT_BELOW = 2**53  # numbers are parsed as floats, as a DataFrame may have written them so
_BLOCK_BYTES = 1 << 20
_KINDS = {
    "request": Kind.REQUEST,
    "end": Kind.END,
    "tokens": Kind.TOKENS,
    "alloc": Kind.ALLOC,
    "share": Kind.SHARE,
    "release": Kind.RELEASE,
    "write": Kind.WRITE,
    "read": Kind.READ,
}
_FIELDS = {
    "event": pa.string(),
    **dict.fromkeys(("t", "step", "at", "row"), pa.float64()),
    "discarded": pa.bool_(),
    "tokens": pa.list_(pa.float64()),
    "slots": pa.list_(pa.list_(pa.float64())),
}
_SCHEMAS = [
    pa.schema(_FIELDS | {"pool": pool, "request": request})
    for pool, request in itertools.product((pa.string(), pa.float64()), repeat=2)
]


@dataclass(frozen=True)
class NameColumn:
    names: list[str | None]  # the distinct ones; None where the field is missing or is no name
    indices: Array  # into `names`, for each line

    def look_up(self, values: dict[str, int]) -> Array:
        """The value of each line's name, or 0."""
        found: Array = np.array([0 if name is None else values.get(name, 0) for name in self.names])[self.indices]
        return found


@dataclass(frozen=True)
class LineColumns:
    """Each array has an entry for each line, but for `runs` and `tokens`. Only routine lines' numbers are valid."""

    kinds: Array  # 0 for the rarer events
    is_routine: Array  # provided that its request and pool are declared, and that the pool has `highest_stop` slots
    requests: NameColumn
    pools: NameColumn
    time: Array
    step: Array
    at: Array
    row: Array  # -1 if none is given
    discarded: Array
    runs: Array  # of all lines
    run_counts: Array
    slot_counts: Array
    highest_stop: Array
    tokens: Array  # of all lines
    token_counts: Array


def parse_columns(lines: list[str]) -> LineColumns | None:
    """None unless each line is one JSON object whose fields have their usual types."""
    table = _parse(lines)
    if table is None:
        return None
    kinds = _names(table["event"]).look_up(dict(_KINDS))
    time, has_time = _numbers(table["t"])
    step, has_step = _numbers(table["step"])
    row, has_row = _numbers(table["row"])
    at, _ = _numbers(table["at"])
    is_claim = np.isin(kinds, (Kind.ALLOC, Kind.SHARE, Kind.RELEASE))
    at = np.where(is_claim, 0, at)

    tokens, token_counts = _flatten(table["tokens"])
    tokens, _ = _numbers(tokens)
    has_tokens = (token_counts > 0) & _all_in_each(_is_whole(tokens, -_EXACT_BELOW + 1, _EXACT_BELOW - 1), token_counts)
    runs, run_counts = _runs(table["slots"])
    lengths = runs[:, 1] - runs[:, 0]
    has_slots = (run_counts > 0) & _all_in_each(lengths > 0, run_counts)
    slot_counts = _reduce_each(np.add, lengths, run_counts)

    is_tokens = kinds == Kind.TOKENS
    is_routine = np.where(is_tokens, has_tokens, has_slots & (is_claim | np.isin(kinds, (Kind.WRITE, Kind.READ))))
    is_routine &= _is_whole(at, 0, MAX_POSITION - np.where(is_tokens, token_counts, slot_counts))
    is_routine &= ~has_time | ((time >= 0) & (time < YEAR_2200))
    is_routine &= ~has_step | _is_whole(step, 1, _EXACT_BELOW - 1)
    is_routine &= ~has_row | _is_whole(row, 0, MAX_ROW)
    return LineColumns(
        kinds=kinds,
        is_routine=is_routine,
        requests=_names(table["request"]),
        pools=_names(table["pool"]),
        time=np.where(has_time, np.maximum(time, np.nextafter(0, 1)), 0),  # 0 stands for no time
        step=_integers(np.where(has_step, step, 0)),
        at=_integers(at),
        row=_integers(np.where(has_row, row, -1)),
        discarded=_numbers(table["discarded"].cast(pa.float64()))[0] == 1,
        runs=runs,
        run_counts=run_counts,
        slot_counts=slot_counts,
        highest_stop=_reduce_each(np.maximum, runs[:, 1], run_counts),
        tokens=_integers(tokens),
        token_counts=token_counts,
    )


def _parse(lines: list[str]) -> pa.RecordBatch | None:
    try:
        data = "".join(lines).encode()
    except UnicodeEncodeError:  # the file has bytes that could not be decoded
        return None
    # Arrow would also take an object that spans lines, and stops at a zero byte.
    if not data.startswith(b"{") or data.count(b"}\n{") != len(lines) - 1 or b"\0" in data:
        return None
    # Blocks are parsed side by side. Each must hold any line, at up to four bytes a character.
    block_size = min(max(_BLOCK_BYTES, 4 * max(map(len, lines))), len(data)) + 1
    reading = pyarrow.json.ReadOptions(use_threads=len(data) > block_size, block_size=block_size)
    for schema in _SCHEMAS:
        parsing = pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore")
        with contextlib.suppress(pa.ArrowException):
            table = pyarrow.json.read_json(pa.BufferReader(data), reading, parsing)
            table.validate(full=True)
            return table.combine_chunks().to_batches()[0] if len(table) == len(lines) else None
    return None


def _numbers(column: pa.Array) -> tuple[Array, Array]:
    """The values, with NaN where there is none, and where there is one."""
    return column.to_numpy(zero_copy_only=False), column.is_valid().to_numpy(zero_copy_only=False)


def _is_whole(values: Array, least: int, most: Array | int) -> Array:
    is_whole: Array = (values >= least) & (values <= most) & (values == np.floor(values))
    return is_whole


def _integers(values: Array) -> Array:
    with np.errstate(invalid="ignore"):  # a line with NaN or a huge number is not routine
        return values.astype(np.int64)


def _names(column: pa.Array) -> NameColumn:
    def name(value: str | float | None) -> str | None:
        if isinstance(value, float):
            return str(int(value)) if value.is_integer() and abs(value) < _EXACT_BELOW else None
        return value

    encoded = column.dictionary_encode(null_encoding="encode")
    # 0.0 and -0.0 are two values, but one name.
    distinct: dict[str | None, int] = {}
    indices = [distinct.setdefault(name(value), len(distinct)) for value in encoded.dictionary.to_pylist()]
    return NameColumn(list(distinct), np.array(indices)[encoded.indices.to_numpy()])


def _flatten(lists: pa.Array) -> tuple[pa.Array, Array]:
    """The items of all lists, and how many each has."""
    return lists.flatten(), lists.value_lengths().fill_null(0).to_numpy().astype(np.int64)


def _runs(column: pa.Array) -> tuple[Array, Array]:
    """The runs of all lines, and how many each has. What is not a pair of slot numbers becomes an empty run."""
    pairs, run_counts = _flatten(column)
    bounds, sizes = _flatten(pairs)
    bounds, _ = _numbers(bounds)
    is_pair = (sizes == 2) & _all_in_each(_is_whole(bounds, 0, np.iinfo(np.int32).max), sizes)
    if is_pair.all():
        return _integers(bounds).reshape(-1, 2), run_counts
    runs = np.zeros((len(sizes), 2), np.int64)
    runs[is_pair] = bounds[is_pair.repeat(sizes)].reshape(-1, 2)
    return runs, run_counts


def _reduce_each(operation: np.ufunc, values: Array, counts: Array) -> Array:
    """For consecutive groups of `counts` values. An empty group gives 0."""
    reduced = np.zeros(len(counts), values.dtype)
    reduced[counts > 0] = operation.reduceat(values, (counts.cumsum() - counts)[counts > 0])
    return reduced


def _all_in_each(holds: Array, counts: Array) -> Array:
    return np.ones(len(counts), np.bool_) if holds.all() else ~_reduce_each(np.logical_or, ~holds, counts)
