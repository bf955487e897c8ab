"""A slot's fingerprint: the sum of its words, each times a secret random weight, modulo 2**64.

Two different contents collide with a chance of about 2**-32 at worst. The sum is linear, so the collector passes it
through a one-way hash before anything is stored.

Weights take twice the memory of the words that they multiply. So in a slot over 4 MiB, such as a recurrent state, they
repeat, and each further period's sum is multiplied by a secret factor. There the worst chance is about 2**-26.
"""

import hashlib
import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from kvforensics.probe.cache.layered import LayeredKV
from kvforensics.probe.device.pointer_table import PERIOD_BITS, build_pointer_table

_CHUNK_BYTES = 1 << 22  # bounds the temporary memory that torch takes from the engine's device


class SlotHasher:
    """One pool's KV, with the weights that fingerprint it. `TorchOps.fingerprint` applies them."""

    def __init__(self, kv: Tensor | LayeredKV, seed: str) -> None:
        """Waits for its uploads, so that any stream may use them."""
        self.kv = kv
        self.device = kv.device
        self.slot_bytes = math.prod(kv.shape[1:]) * kv.dtype.itemsize
        self.word_bytes = 1 if self.slot_bytes % 4 else 4
        self.slots_per_chunk = max(1, _CHUNK_BYTES // self.slot_bytes)
        slot_words = self.slot_bytes // self.word_bytes
        self.period = min(slot_words, 1 << PERIOD_BITS)
        self.num_periods = -(-slot_words // self.period)

        # SHAKE rather than numpy's generator, so that hosts with different numpy versions agree.
        random_bytes = hashlib.shake_128(seed.encode()).digest((self.period + self.num_periods) * 8)
        odd_numbers = np.frombuffer(random_bytes, "<i8") | 1
        odd_numbers[self.period] = 1  # the first period's factor
        self.weights = torch.from_numpy(odd_numbers[: self.period]).to(kv.device)
        self.factors = torch.from_numpy(odd_numbers[self.period :].copy()).to(kv.device)
        self.pointers = build_pointer_table(kv)

    def gather(self, indices: Tensor) -> Tensor:
        """One row for each index, clamped to avoid a device-side assert. The host rejects a bad index later."""
        return self.kv[indices.clamp(0, self.kv.shape[0] - 1)].contiguous().flatten(1)

    def gather_bytes(self, indices: Tensor) -> Tensor:
        return self.gather(indices).view(torch.uint8)

    def gather_periods(self, index: Tensor) -> Iterator[Tensor]:
        """One large slot, as a row for each period of the weights. Only one of its parts is copied at a time."""
        index = index.clamp(0, self.kv.shape[0] - 1)
        parts = self.kv.gather_parts(index) if isinstance(self.kv, LayeredKV) else [self.kv[index]]
        period_bytes = self.period * self.word_bytes
        pending: list[Tensor] = []
        for part in parts:
            pending.append(part.contiguous().view(-1).view(torch.uint8))
            if sum(map(len, pending)) >= period_bytes:
                data = torch.cat(pending)
                cut = len(data) // period_bytes * period_bytes
                for period in torch.split(data[:cut], period_bytes):
                    yield period.view(self.kv.dtype)[None]
                pending = [data[cut:]]
        if sum(map(len, pending)):
            yield torch.cat(pending).view(self.kv.dtype)[None]

    def as_words(self, rows: Tensor) -> Tensor:
        return rows.view(torch.int32 if self.word_bytes == 4 else torch.uint8)

    def digest(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's fingerprint, and whether it holds a NaN. A row is at most one period long."""
        words = self.as_words(rows)
        return (words * self.weights[: words.shape[1]]).sum(1), rows.isnan().any(1)
