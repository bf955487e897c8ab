"""Slots and positions as `[start, stop)` runs: an (n, 2) array, in position order."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

NO_RUNS: Array = np.empty((0, 2), np.int64)
_ONES = np.ones(1 << 12, np.int64).tobytes()


def count(runs: Array) -> int:
    """How many values the runs cover."""
    return int(np.add.reduce(runs[:, 1] - runs[:, 0]))


def all_single(lengths: Array) -> bool:
    """Whether each run is one slot, as in a decode step or on a shuffled pool. Bytes compare faster than arrays."""
    return _ONES.startswith(lengths.tobytes())


def expand(runs: Array) -> Array:
    """Every value that the runs cover, in order."""
    if len(runs) == 1:
        return np.arange(*runs[0].tolist())
    starts = runs[:, 0]
    lengths = runs[:, 1] - starts
    if all_single(lengths):
        return starts.copy()
    values: Array = (runs[:, 1] - lengths.cumsum()).repeat(lengths)
    values += np.arange(len(values))
    return values


def gather_items(items: Array, sizes: Array, order: Array) -> Array:
    """`items` is cut into consecutive pieces of these sizes. Returns the pieces that `order` lists, joined."""
    stops = sizes.cumsum()[order]
    gathered: Array = items[expand(np.column_stack([stops - sizes[order], stops]))]
    return gathered


def to_runs(values: Array) -> Array:
    """The inverse of `expand`: order and repeats are kept."""
    if not len(values):
        return NO_RUNS
    stops = values + 1
    [breaks] = (values[1:] != stops[:-1]).nonzero()
    runs = np.empty((len(breaks) + 1, 2), np.int64)
    if len(runs) == len(values):  # as in a decode step
        runs[:, 0] = values
        runs[:, 1] = stops
        return runs
    runs[0, 0] = values[0]
    runs[1:, 0] = values[breaks + 1]
    runs[-1, 1] = stops[-1]
    runs[:-1, 1] = stops[breaks]
    return runs


def stretch_starts(values: Array) -> Array:
    """Where each stretch of equal values starts."""
    return np.flatnonzero(np.append(len(values) > 0, values[1:] != values[:-1]))


def union(*all_runs: Array) -> Array:
    """Sorted runs, none touching another, that cover what any of the given ones cover."""
    runs = np.concatenate([NO_RUNS, *all_runs])
    if len(runs) < 2:
        return runs if len(runs) else NO_RUNS
    runs = runs[np.argsort(runs[:, 0])]
    reach = np.maximum.accumulate(runs[:, 1])
    apart = runs[1:, 0] > reach[:-1]
    return np.column_stack([runs[np.append(True, apart), 0], reach[np.append(apart, True)]])


def repeated(runs: Array) -> Array:
    """Runs that cover what more than one of the given ones cover."""
    if len(runs) < 2:
        return NO_RUNS
    starts = runs[:, 0].copy()
    stops = runs[:, 1].copy()
    starts.sort()
    stops.sort()
    starts = starts[1:]
    stops = stops[:-1]
    overlaps = starts < stops
    return np.column_stack([starts, stops])[overlaps] if np.count_nonzero(overlaps) else NO_RUNS


def covers(runs: Array, values: Array) -> Array:
    """Which values lie in the runs, which must come from `union`."""
    covered: Array = runs.ravel().searchsorted(values, "right") % 2 == 1
    return covered


def without(runs: Array, removed: Array) -> Array:
    """The runs, less the values in `removed`, which must come from `union`."""
    if not len(runs) or not len(removed):
        return runs
    values = expand(runs)
    return to_runs(values[~covers(removed, values)])


def single(start: int, stop: int) -> Array:
    """One run."""
    return np.array([[start, stop]], np.int64)


def grown(array: Array, length: int, fill: int = 0) -> Array:
    """`array`, or a longer copy of it, with room for `length` rows. The slack keeps appending linear."""
    if length <= len(array):
        return array
    longer = np.empty((max(length + 64, len(array) * 3 // 2), *array.shape[1:]), array.dtype)
    longer[: len(array)] = array
    longer[len(array) :] = fill
    return longer
