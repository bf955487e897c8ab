"""The fields of a public event, checked one at a time. Errors name the field and never repeat a token."""

import hashlib
import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np

from kvforensics.errors import BadInput
from kvforensics.events.model import MAX_POSITION
from kvforensics.events.runs import NO_RUNS, Array, count

MAX_NAME_LENGTH = 4096
YEAR_2200 = 7.3e9


class Fields:
    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values

    def __contains__(self, field: str) -> bool:
        return self._values.get(field) is not None

    def _required(self, field: str) -> Any:
        if field not in self:
            raise BadInput(f'"{field}" is missing')
        return self._values[field]

    def name(self, field: str) -> str:
        value = self._required(field)
        # A DataFrame may export ids as floats.
        if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
            value = int(value)
        if not isinstance(value, str | Integral) or isinstance(value, bool):
            raise BadInput(f'"{field}" must be a string or a whole number')
        if len(str(value)) > MAX_NAME_LENGTH:
            raise BadInput(f'"{field}" is longer than the limit of {MAX_NAME_LENGTH:,} characters')
        return str(value).encode(errors="replace").decode()

    def optional_name(self, field: str) -> str | None:
        return (self.name(field) or None) if field in self else None

    def number(self, field: str, least: int, most: int, default: int | None = None) -> int:
        if default is not None and field not in self:
            return default
        value = self._required(field)
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if not isinstance(value, Integral) or isinstance(value, bool) or not least <= int(value) <= most:
            raise BadInput(f'"{field}" must be a whole number from {least} to {most:,}')
        return int(value)

    def flag(self, field: str) -> bool:
        if field in self and not isinstance(self._values[field], bool | np.bool_):
            raise BadInput(f'"{field}" must be true or false')
        return bool(self._values.get(field))

    def time(self) -> float:
        if "t" not in self:
            return 0.0
        value = self._values["t"]
        if not isinstance(value, Real) or isinstance(value, bool) or value < 0 or not value < YEAR_2200:
            raise BadInput('"t" must be a number of seconds (not milliseconds) since 1970')
        # 0 stands for no time.
        return max(float(value), math.ulp(0))

    def _integers(self, field: str, shape: str) -> Array:
        value = self._required(field)
        try:
            array = np.asarray(value)
        except (ValueError, TypeError, RuntimeError):
            raise BadInput(f'"{field}" must be {shape}') from None
        whole = array.dtype.kind in "iu" or (
            array.dtype.kind == "f" and bool(np.all((np.abs(array) < 2**53) & (array == np.round(array))))
        )
        if not array.ndim or not whole:
            raise BadInput(f'"{field}" must be {shape}')
        return array.astype(np.int64)

    def tokens(self, at: int) -> Array:
        tokens = self._integers("tokens", "a list of token ids")
        if tokens.ndim != 1:
            raise BadInput('"tokens" must be a flat list of token ids')
        if at + len(tokens) > MAX_POSITION:
            raise BadInput(f'"tokens" goes past the limit of {MAX_POSITION:,} positions')
        return tokens

    def runs(self, field: str, pool_slots: int) -> Array:
        shape = "a list of [start, stop) pairs, such as [[0, 16], [32, 40]]"
        runs = self._integers(field, shape)
        if runs.shape == (0,):
            return NO_RUNS
        if runs.ndim != 2 or runs.shape[1] != 2:
            raise BadInput(f'"{field}" must be {shape}')
        wrong = runs[(runs[:, 0] < 0) | (runs[:, 0] > runs[:, 1]) | (runs[:, 1] > pool_slots)]
        if len(wrong):
            raise BadInput(f'"{field}" has the run {wrong[0].tolist()}; it needs 0 <= start <= stop <= {pool_slots}')
        if count(runs) > max(pool_slots, MAX_POSITION):
            raise BadInput(f'"{field}" lists more slots than the pool has; check for repeats')
        return runs[runs[:, 0] < runs[:, 1]]

    def hashes(self, field: str, expected: int) -> Array:
        """One number or string a slot, as 64 bits. The number 0 stays 0: it stands for all-zero bytes."""
        values = self._required(field)
        if not isinstance(values, list | tuple | np.ndarray) or len(values) != expected:
            raise BadInput(f'"{field}" must be a list with one value for each of the {expected} slots')
        if not all(isinstance(value, str | bytes | Integral) for value in values):
            raise BadInput(f'"{field}" must hold whole numbers or strings')
        return np.array([_as_64_bits(value) for value in values], np.uint64)


def _as_64_bits(value: str | bytes | Integral) -> int:
    if isinstance(value, Integral):
        return int(value) % 2**64
    data = value.encode(errors="replace") if isinstance(value, str) else value
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little")
