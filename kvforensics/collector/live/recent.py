"""Mappings that forget."""

import time
from collections import OrderedDict
from typing import Generic, TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")

_SHELF_BYTES, _SHELF_ENTRIES, _SHELF_SECONDS = 1 << 28, 8192, 900.0


class Recent(OrderedDict[Key, Value]):
    def __init__(self, most: int) -> None:
        super().__init__()
        self._most = most

    def put(self, key: Key, value: Value) -> None:
        """Past its size, what was put longest ago goes."""
        self[key] = value
        self.move_to_end(key)
        if len(self) > self._most:
            self.popitem(last=False)


class Shelf(Generic[Value]):
    """Parcels by transfer, within limits of number, size and age: nobody may ever come for them."""

    def __init__(self) -> None:
        self._entries: OrderedDict[str, tuple[Value, int, float]] = OrderedDict()
        self._bytes = 0

    def get(self, transfer: str) -> Value | None:
        return entry[0] if (entry := self._entries.get(transfer)) else None

    def drop(self, transfer: str) -> None:
        if entry := self._entries.pop(transfer, None):
            self._bytes -= entry[1]

    def put(self, transfer: str, value: Value, size: int) -> None:
        self.drop(transfer)
        self._entries[transfer], self._bytes = (value, size, now := time.monotonic()), self._bytes + size
        while self._entries:
            oldest, (_, _, since) = next(iter(self._entries.items()))
            if self._bytes <= _SHELF_BYTES and len(self._entries) <= _SHELF_ENTRIES and now - since < _SHELF_SECONDS:
                break
            self.drop(oldest)
