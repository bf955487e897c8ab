"""A slot's fingerprint: the sum of its words, each times a secret random weight, modulo 2**64.

Two different contents agree with a chance of about 2**-32 at worst. The sum is linear, so the collector makes it
one-way before anything is stored.

Weights take twice the memory of the words that they weigh. So in a slot over 4 MiB, such as a recurrent state, they
repeat, and each further period's sum is multiplied by a secret factor. There the worst chance is about 2**-26.
"""

import hashlib
import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from kvforensics.probe.cache.layered import LayeredKV
from kvforensics.probe.device.pointer_table import PERIOD_BITS, pointers
from kvforensics.probe.device.torch_ops import TorchOps

_PIECE_BYTES = 1 << 22  # bounds the temporary memory that torch takes from the engine's device


class SlotHasher:
    def __init__(self, kv: Tensor | LayeredKV, seed: str, work: TorchOps | None = None) -> None:
        """Waits for its uploads, so that any stream may use them."""
        self.kv, self.work = kv, work or TorchOps()
        self.slot_bytes = math.prod(kv.shape[1:]) * kv.element_size()
        self.word = 1 if self.slot_bytes % 4 else 4
        self.piece = max(1, _PIECE_BYTES // self.slot_bytes)
        words = self.slot_bytes // self.word
        self.period = min(words, 1 << PERIOD_BITS)
        self.periods = -(-words // self.period)
        # The same on every host that has the seed, whatever its numpy.
        stream = hashlib.shake_128(seed.encode()).digest((self.period + self.periods) * 8)
        odd = np.frombuffer(stream, "<i8") | 1
        odd[self.period] = 1
        self.weights = torch.from_numpy(odd[: self.period]).to(kv.device)
        self.factors = torch.from_numpy(odd[self.period :].copy()).to(kv.device)
        self.pointers = pointers(kv)

    def gather(self, indices: Tensor) -> Tensor:
        """An index out of range would abort the engine's device. The host refuses it once it has landed."""
        return self.kv[indices.clamp(0, self.kv.shape[0] - 1)].contiguous().flatten(1)

    def raw(self, indices: Tensor) -> Tensor:
        return self.gather(indices).view(torch.uint8)

    def words(self, rows: Tensor) -> Tensor:
        return rows.view(torch.int32 if self.word == 4 else torch.uint8)

    def digest(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's fingerprint, and whether it holds a NaN. A row is at most one period of the weights."""
        words = self.words(rows)
        return (words * self.weights[: words.shape[1]]).sum(1), rows.isnan().any(1)

    def by_period(self, index: Tensor) -> Iterator[Tensor]:
        """One slot, as a row for each period of the weights. Only one part of it is copied at a time."""
        index = index.clamp(0, self.kv.shape[0] - 1)
        parts = self.kv.by_part(index) if isinstance(self.kv, LayeredKV) else [self.kv[index]]
        size = self.period * self.word
        pending: list[Tensor] = []
        for part in parts:
            pending.append(part.contiguous().view(-1).view(torch.uint8))
            if sum(map(len, pending)) >= size:
                data = torch.cat(pending)
                whole = len(data) // size * size
                for period in torch.split(data[:whole], size):
                    yield period.view(self.kv.dtype)[None]
                pending = [data[whole:]]
        if sum(map(len, pending)):
            yield torch.cat(pending).view(self.kv.dtype)[None]

    def fingerprints(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Each slot's fingerprint, and 1 if it holds a NaN. Both are 0 for an index that is out of range."""
        count = len(indices)
        words = self.weights.new_zeros(3, count)
        if count:
            words[0] = indices
            self.work.fingerprint(self, words.view(-1), 0, count, count)
        return words[1], words[2]
