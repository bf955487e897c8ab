"""Before the kernels are trusted with an engine's memory, each is compiled and held to torch on a small case."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from kvforensics.probe.cache.attention_metadata import AttentionMetadata
from kvforensics.probe.cache.block_table import PagedBlockTable, RaggedBlockTable
from kvforensics.probe.cache.pool import KVPool
from kvforensics.probe.device import kernel_args
from kvforensics.probe.device.hashing import SlotHasher
from kvforensics.probe.device.kernels.triton_ops import TritonOps
from kvforensics.probe.device.torch_ops import TorchOps

# A slot's rows and their bytes, for each variant of the fingerprint kernel: loads of 4, 2 or 1 bytes, and weights for
# words or for bytes. None is left to be compiled when a recording starts, as the engine may be serving by then.
_VARIANTS = (1, 4), (2, 2), (4, 1), (3, 2), (1, 3)


class Disagreement(Exception):
    """A kernel's result is not torch's."""


def _results(work: TorchOps, device: torch.device) -> list[Tensor]:
    table = torch.arange(64, dtype=torch.int32, device=device).view(2, 32)
    rows, lengths, bounds = (torch.tensor(each, device=device) for each in ([1, 0], [5, 9], [0, 1, 2]))
    staged = RaggedBlockTable(torch.zeros_like(bounds), table.new_zeros(64))
    work.stage(kernel_args.PackRowsJob(table, rows, lengths, 1, None, np.array([6, 10]), staged.bounds, staged.entries))

    tables = AttentionMetadata(
        KVPool("", 64, 1, 1), lengths, staged, staged.bounds, bounds, True, [PagedBlockTable(table, 2, rows)]
    )
    log = torch.zeros(64, dtype=torch.int64, device="cpu", pin_memory=device.type != "cpu")
    words, shadow = bounds.new_zeros(kernel_args.WORDS + 32), table.new_zeros(64)
    job = kernel_args.DiffTablesJob(tables, rows, rows, np.array([16, 16]), 16, words, 0, shadow, log)
    order = kernel_args.order(job, 32)
    words[: len(order)] = words.new_tensor(order)
    words[kernel_args.WORDS :][:6] = words.new_tensor([1, 17, 16, 16, 1, 1])
    work.compare(job)

    sums = [*SlotHasher((table - 30).sqrt().to(torch.bfloat16), "", work).fingerprints(bounds)]
    cache = (table * 5).to(torch.uint8).view(2, 4, 8)
    for height, width in _VARIANTS:
        sums += SlotHasher(cache[:, :height, :width], "", work).fingerprints(bounds)
    results = [each.cpu() for each in (words[kernel_args.LOGGED], words[kernel_args.WORDS :], shadow[1:], *sums)]
    return [*results, log[:16].sort().values]


def tried(device: torch.device, failed: Callable[[Exception], None]) -> TorchOps:
    work = TritonOps(device, failed)
    if all(map(torch.equal, _results(work, device), _results(TorchOps(), device))):
        return work
    raise Disagreement
