"""What a rank's kernels get under context parallelism, put in terms of whole requests. Nothing waits for the device."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvforensics.engines.vllm.runners import PreparedBatch
from kvforensics.events.position_shard import PositionShard
from kvforensics.probe.device.buffers import upload


class ShardedLengths:
    """With decode context parallelism a kernel gets its rank's own lengths, and reads too far if one is too long."""

    def __init__(self, shard: PositionShard, model_runner: Any) -> None:
        self._shard = shard
        self.stops = torch.zeros(model_runner.max_num_reqs, dtype=torch.int32, device=model_runner.device)

    def update(self, batch: Any) -> None:
        """`stops` stays in place, so that a step's launches can be repeated."""
        rows = slice(batch.num_reqs)
        torch.maximum(self._shard.stops(batch.dcp_local_seq_lens[rows]), batch.seq_lens[rows], out=self.stops[rows])


def whole_requests(manager: Any, local: Any, block_tables: Sequence[Tensor], slot_mappings: Tensor) -> PreparedBatch:
    """With prefill context parallelism, each rank attends for a few pieces of the batch, and stores the KV of all.

    So a request reads as far as its last piece on this rank does, and nothing if it has none here.
    """
    whole = manager.global_batch
    last_pieces = {req_id: row for row, req_id in enumerate(local.req_ids) if local.num_scheduled_tokens[row]}
    rows = upload(np.array([last_pieces.get(req_id, -1) for req_id in whole.req_ids]), local.seq_lens.device)
    batch = dataclasses.replace(whole, seq_lens=local.seq_lens[rows].masked_fill_(rows < 0, 0))
    # The slot mapping is in the order of the gathered tokens, as the hidden states are.
    return batch, [table[rows] for table in block_tables], slot_mappings[:, manager._hidden_restore_idx]
