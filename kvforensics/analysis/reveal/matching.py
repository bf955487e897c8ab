"""The nearest token to each slot's values, and how sure that is.

Each head is compared by direction alone, so no fp8 scale matters. A token's weight falls with a power of its distance,
and its confidence is its share of all weight. Unlike a Gaussian, that stays modest when the error is not noise.
"""

from typing import NamedTuple

import numpy as np

from kvforensics.analysis.reveal.first_layer import unit
from kvforensics.analysis.reveal.revelation import CONFIDENT
from kvforensics.events.runs import Array

MIN_DIMENSIONS = 16  # with fewer, some token is near by chance
_MAX_POWER = 16
_NO_TOKEN_DISTANCE = 0.35  # "none of them" competes from this far
# Rounding alone moves values this far, so less is no nearer. A wider cache may still be computed in bf16.
_ROUNDING = {"float8_e4m3": 0.027, "float8_e5m2": 0.054}
_BF16_ROUNDING = 0.004
_CELLS_AT_ONCE = 1 << 23


class Matches(NamedTuple):
    tokens: Array
    confidence: Array
    distance: Array
    fits: Array  # the weights explain these values, if perhaps with any of several tokens


def nearest(values: Array, directions: Array, dtype: str) -> Matches:
    """`values` is [slot, head, dimension], and `directions` has the same heads."""
    heads = values.shape[1]
    rows, inverse = np.unique(unit(values).reshape(len(values), -1), axis=0, return_inverse=True)
    table, power = directions.reshape(len(directions), -1), min(rows.shape[1] / 2, _MAX_POWER)
    rounding = next((each for name, each in _ROUNDING.items() if dtype.startswith(name)), _BF16_ROUNDING)
    tokens, confidence, distance = np.empty(len(rows), np.int64), np.empty(len(rows)), np.empty(len(rows))
    at_once = max(1, _CELLS_AT_ONCE // len(table))
    for start in range(0, len(rows), at_once):
        chosen = slice(start, start + at_once)
        squares = 2 - rows[chosen] @ table.T * np.float32(2 / heads)
        tokens[chosen] = squares.argmin(axis=1)
        np.maximum(squares, rounding**2, out=squares)
        least = squares.min(axis=1)
        # The floor keeps clear of denormal numbers, which are slow.
        weights = np.maximum(least[:, None] / squares, 1e-4) ** (power / 2)
        none = (least.astype(float) / _NO_TOKEN_DISTANCE**2) ** (power / 2)
        confidence[chosen], distance[chosen] = 1 / (weights.sum(axis=1, dtype=float) + none), np.sqrt(least)
    fits = (confidence >= CONFIDENT) | (distance <= 1.5 * rounding)
    return Matches(*(column[inverse.ravel()] for column in (tokens, confidence, distance, fits)))
