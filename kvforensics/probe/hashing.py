"""A slot's fingerprint: the sum of its words, each times a secret random weight, modulo 2**64.

Two different contents agree with a chance of about 2**-32 at worst. The sum is linear, so the collector makes it
one-way before anything is stored.
"""

import hashlib
import math

import numpy as np
import torch
from torch import Tensor

from kvforensics.probe.layered import Layered
from kvforensics.probe.pointers import pointers
from kvforensics.probe.torch_work import TorchWork

_PIECE_BYTES = 1 << 22  # bounds the temporary memory that torch takes from the engine's device


class Hasher:
    def __init__(self, kv: Tensor | Layered, seed: str, work: TorchWork | None = None) -> None:
        """Waits for its uploads, so that any stream may use them."""
        self.kv, self.work = kv, work or TorchWork()
        self.slot_bytes = math.prod(kv.shape[1:]) * kv.element_size()
        self.word = 1 if self.slot_bytes % 4 else 4
        self.piece = max(1, _PIECE_BYTES // self.slot_bytes)
        # The same on every host that has the seed, whatever its numpy.
        stream = hashlib.shake_128(seed.encode()).digest(self.slot_bytes // self.word * 8)
        self.weights = torch.from_numpy(np.frombuffer(stream, "<i8") | 1).to(kv.device)
        self.pointers = pointers(kv)
        self.work.prepare(self)

    def gather(self, indices: Tensor) -> Tensor:
        """An index out of range would abort the engine's device. The host refuses it once it has landed."""
        return self.kv[indices.clamp(0, self.kv.shape[0] - 1)].contiguous().flatten(1)

    def raw(self, indices: Tensor) -> Tensor:
        return self.gather(indices).view(torch.uint8)

    def words(self, rows: Tensor) -> Tensor:
        return rows.view(torch.int32 if self.word == 4 else torch.uint8)

    def digest(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's fingerprint, and whether it holds a NaN."""
        return (self.words(rows) * self.weights).sum(1), rows.isnan().any(1)

    def fingerprints(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Each slot's fingerprint, and 1 if it holds a NaN. Both are 0 for an index that is out of range."""
        count = len(indices)
        words = self.weights.new_zeros(3, count)
        if count:
            words[0] = indices
            self.work.fingerprint(self, words.view(-1), 0, count, count)
        return words[1], words[2]
