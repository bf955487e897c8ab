"""Which ranks exchange which KV heads, when a transfer's two sides have different tensor-parallel sizes.

Both engines deal heads to ranks in order. With more ranks than heads, neighbouring ranks hold the same head. MLA's
latents count as one head.
"""

from typing import Any, NamedTuple

from kvforensics.probe.cache.pool import KVPool
from kvforensics.probe.device.heads import num_heads
from kvforensics.probe.ranks import Rank


class Senders(NamedTuple):
    """Whose records a receiving rank's KV is checked against."""

    shards: list[str]  # as in `Rank.shard`. There are several if it gathers their heads
    info: dict[str, Any]  # for its RECEIVE events


def split_shards(rank: Rank, pool: KVPool, receivers: int) -> list[str]:
    """The parts of this rank's heads that so many `receivers` take. Empty if each takes all that it has."""
    heads = num_heads(pool)
    parts = min(heads, receivers)
    if parts < 2 or heads % parts:
        return []
    return [_shard(rank, rank.tensor_rank * parts + part, rank.tensor_ranks * parts) for part in range(parts)]


def senders_of(rank: Rank, pool: KVPool, sender_tp_size: int, model_heads: int) -> Senders:
    """`model_heads` is how many KV heads the model has. It matters only where this rank has a single one."""
    tp_size = rank.tensor_ranks
    if sender_tp_size == tp_size:
        return Senders([rank.shard], {})
    info: dict[str, Any] = {}
    heads = num_heads(pool)
    total_heads = heads * tp_size if heads > 1 else min(model_heads, tp_size)
    if pool.recurrent:
        # Every rank has a part of a state, and the parts are not slices of one dimension.
        info["sliced"] = True
        total_heads = sender_tp_size
    if sender_tp_size > tp_size:
        ratio = sender_tp_size // tp_size
        replicas = max(1, sender_tp_size // total_heads)
        ranks = range(rank.tensor_rank * ratio, (rank.tensor_rank + 1) * ratio, replicas)
        return Senders([_shard(rank, sender, sender_tp_size) for sender in ranks], info)
    # If the sender splits its heads, it names each part as a rank that had only those would.
    parts = max(sender_tp_size, min(tp_size, total_heads))
    if parts < tp_size:
        info["receivers"] = tp_size // parts
    return Senders([_shard(rank, rank.tensor_rank * parts // tp_size, parts)], info)


def _shard(rank: Rank, tensor_rank: int, tensor_ranks: int) -> str:
    return rank._replace(tensor_rank=tensor_rank, tensor_ranks=tensor_ranks).shard
