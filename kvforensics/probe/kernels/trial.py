"""Before the kernels are trusted with an engine's memory, each is compiled and held to torch on a small case."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from kvforensics.probe import orders
from kvforensics.probe.hashing import Hasher
from kvforensics.probe.kernels.work import TritonWork
from kvforensics.probe.listings import Packed, Paged
from kvforensics.probe.pool import Pool
from kvforensics.probe.tables import Tables
from kvforensics.probe.torch_work import TorchWork

# A slot's rows and their bytes, for each variant of the fingerprint kernel: loads of 4, 2 or 1 bytes, and weights for
# words or for bytes. None is left to be compiled when a recording starts, as the engine may be serving by then.
_VARIANTS = (1, 4), (2, 2), (4, 1), (3, 2), (1, 3)


class Disagreement(Exception):
    """A kernel's result is not torch's."""


def _results(work: TorchWork, device: torch.device) -> list[Tensor]:
    table = torch.arange(64, dtype=torch.int32, device=device).view(2, 32)
    rows, lengths, bounds = (torch.tensor(each, device=device) for each in ([1, 0], [5, 9], [0, 1, 2]))
    staged = Packed(torch.zeros_like(bounds), table.new_zeros(64))
    work.stage(orders.Staging(table, rows, lengths, 1, None, np.array([6, 10]), staged.bounds, staged.entries))

    tables = Tables(Pool("", 64, 1, 1), lengths, staged, staged.bounds, bounds, True, [Paged(table, 2, rows)])
    log = torch.zeros(64, dtype=torch.int64, device="cpu", pin_memory=device.type != "cpu")
    words, shadow = bounds.new_zeros(orders.WORDS + 32), table.new_zeros(64)
    job = orders.Comparing(tables, rows, rows, np.array([16, 16]), 16, words, 0, shadow, log)
    order = orders.order(job, 32)
    words[: len(order)] = words.new_tensor(order)
    words[orders.WORDS :][:6] = words.new_tensor([1, 17, 16, 16, 1, 1])
    work.compare(job)

    sums = [*Hasher((table - 30).sqrt().to(torch.bfloat16), "", work).fingerprints(bounds)]
    cache = (table * 5).to(torch.uint8).view(2, 4, 8)
    for height, width in _VARIANTS:
        sums += Hasher(cache[:, :height, :width], "", work).fingerprints(bounds)
    results = [each.cpu() for each in (words[orders.LOGGED], words[orders.WORDS :], shadow[1:], *sums)]
    return [*results, log[:16].sort().values]


def tried(device: torch.device, failed: Callable[[Exception], None]) -> TorchWork:
    work = TritonWork(device, failed)
    if all(map(torch.equal, _results(work, device), _results(TorchWork(), device))):
        return work
    raise Disagreement
