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
_NO_TOKEN_DISTANCE = 0.35  # at this distance, "none of the tokens" is as likely as the nearest
# Rounding alone moves values this far, so smaller distances count as equal. A wider cache may be computed in bf16.
_ROUNDING = {"float8_e4m3": 0.027, "float8_e5m2": 0.054}
_BF16_ROUNDING = 0.004
_BATCH_CELLS = 1 << 23


class Matches(NamedTuple):
    tokens: Array
    confidence: Array
    distance: Array
    fits: Array  # some token explains these values, though perhaps several do


def nearest(values: Array, directions: Array, dtype: str) -> Matches:
    """`values` is [slot, head, dimension], and `directions` has the same heads."""
    heads = values.shape[1]
    rows, inverse = np.unique(unit(values).reshape(len(values), -1), axis=0, return_inverse=True)
    table = directions.reshape(len(directions), -1)
    power = min(rows.shape[1] / 2, _MAX_POWER)
    rounding = next((error for name, error in _ROUNDING.items() if dtype.startswith(name)), _BF16_ROUNDING)
    tokens = np.empty(len(rows), np.int64)
    confidence = np.empty(len(rows))
    distance = np.empty(len(rows))
    batch_size = max(1, _BATCH_CELLS // len(table))
    for start in range(0, len(rows), batch_size):
        batch = slice(start, start + batch_size)
        squares = 2 - rows[batch] @ table.T * np.float32(2 / heads)
        tokens[batch] = squares.argmin(axis=1)
        np.maximum(squares, rounding**2, out=squares)
        least = squares.min(axis=1)
        # The floor keeps clear of denormal numbers, which are slow.
        weights = np.maximum(least[:, None] / squares, 1e-4) ** (power / 2)
        none = (least.astype(float) / _NO_TOKEN_DISTANCE**2) ** (power / 2)
        confidence[batch] = 1 / (weights.sum(axis=1, dtype=float) + none)
        distance[batch] = np.sqrt(least)
    fits = (confidence >= CONFIDENT) | (distance <= 1.5 * rounding)
    return Matches(*(column[inverse.ravel()] for column in (tokens, confidence, distance, fits)))
