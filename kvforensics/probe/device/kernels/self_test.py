"""Before the kernels touch an engine's memory, each is compiled and compared with torch on a small case."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from kvforensics.probe.cache.attention_metadata import AttentionMetadata
from kvforensics.probe.cache.block_table import PagedBlockTable, RaggedBlockTable
from kvforensics.probe.cache.pool import KVPool
from kvforensics.probe.device.hashing import SlotHasher
from kvforensics.probe.device.kernel_args import ARG_WORDS, LOG_COUNT, OUTGROWN, DiffTablesJob, PackRowsJob, pack_args
from kvforensics.probe.device.kernels.triton_ops import TritonOps
from kvforensics.probe.device.torch_ops import TorchOps

# A slot's shape in bytes for each variant of the fingerprint kernel: loads of 4, 2 or 1 bytes, and weights for words or
# for bytes. All are compiled now, as the engine may already be serving when a recording starts.
_SLOT_SHAPES = (1, 4), (2, 2), (4, 1), (3, 2), (1, 3)


class KernelMismatch(Exception):
    """A kernel's result differs from torch's."""


def run_all_kernels(ops: TorchOps, device: torch.device) -> list[Tensor]:
    table = torch.arange(64, dtype=torch.int32, device=device).view(2, 32)
    rows = torch.tensor([1, 0], device=device)
    seq_lens = torch.tensor([5, 9], device=device)
    query_start_loc = torch.tensor([0, 1, 2], device=device)
    ragged = RaggedBlockTable(torch.zeros_like(query_start_loc), table.new_zeros(64))
    ops.pack_rows(PackRowsJob(table, rows, seq_lens, 1, None, np.array([6, 10]), ragged.kv_indptr, ragged.entries))

    metadata = AttentionMetadata(
        KVPool("", 64, 1, 1),
        slot_mapping=seq_lens,
        block_table=ragged,
        seq_lens=ragged.kv_indptr,
        query_start_loc=query_start_loc,
        seq_lens_cumulative=True,
        backend_tables=[PagedBlockTable(table, 2, rows)],
    )
    log = torch.zeros(64, dtype=torch.int64, device="cpu", pin_memory=device.type != "cpu")
    buffer = rows.new_ones(ARG_WORDS + 32)
    shadow = table.new_zeros(64)
    job = DiffTablesJob(metadata, rows, rows, np.array([16, 16]), 16, buffer, 0, shadow, log, seq_lens, 4)
    args = pack_args(job, log_capacity=32)
    buffer[: len(args)] = buffer.new_tensor(args)
    buffer[ARG_WORDS:][:6] = buffer.new_tensor([1, 17, 16, 16, 1, 1])  # two new regions of 16 entries
    ops.diff_tables(job)
    results = [buffer[LOG_COUNT], buffer[OUTGROWN], buffer[ARG_WORDS:], shadow[1:]]

    with_nans = (table - 30).sqrt().to(torch.bfloat16)
    cache_bytes = (table * 5).to(torch.uint8).view(2, 4, 8)
    for kv in (with_nans, *(cache_bytes[:, :height, :width] for height, width in _SLOT_SHAPES)):
        results += ops.fingerprints(SlotHasher(kv, ""), query_start_loc)
    on_host = [result.cpu() for result in results]  # waits for the device, so that the log is complete
    return [*on_host, log[:16].sort().values]


def tested_triton_ops(device: torch.device, on_failure: Callable[[Exception], None]) -> TorchOps:
    ops = TritonOps(device, on_failure)
    if not all(map(torch.equal, run_all_kernels(ops, device), run_all_kernels(TorchOps(), device))):
        raise KernelMismatch
    return ops
