"""KV from a store outside the engine: a storage backend behind the host tier, or an external cache.

No store has an adapter. Whatever it loads becomes part of a request's prefix hit, so with a store, the bytes of each
hit are identified once the pass that first reads them has been enqueued. A load that goes layer by layer is done by
then, on that stream.
"""

import sys
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor

from kvforensics.engines.sglang.layout import DevicePools
from kvforensics.engines.sglang.requests import token_ids
from kvforensics.events.model import Kind
from kvforensics.events.runs import Array
from kvforensics.probe.probe import Probe
from kvforensics.probe.ranks import Rank

EXTERNAL_CACHES = ("LMCacheUnifiedRadixCache", "FlexKVRadixCache")
_OWN_ALLOCATIONS = ("alloc_for_extend", "alloc_for_decode", "alloc_for_spec_decode")  # these have their own hooks


def has_external_cache(scheduler: Any) -> bool:
    """Such a cache loads straight into device memory."""
    has_linker = bool(getattr(scheduler, "enable_unified_cache_external_linker", False))
    return has_linker or type(scheduler.tree_cache).__name__ in EXTERNAL_CACHES


def store_shard(scheduler: Any, rank: Rank) -> str | None:
    """For `Probe.store_shard`. A decode server that only saves has one too, as a prefill server may load its KV."""
    if not has_external_cache(scheduler) and not scheduler.server_args.resolved_dict().get("hicache_storage_backend"):
        return None
    is_latent = scheduler.tp_worker.model_runner.use_mla_backend
    heads = 1 if is_latent else scheduler.model_config.get_total_num_kv_heads()
    return f"{rank.stage} {rank.tensor_rank * heads // rank.tensor_ranks}"


class PrefixHit(NamedTuple):
    number: int
    req: Any
    slots: Tensor


class StoreRecorder:
    def __init__(self, probe: Probe, pools: DevicePools, tree_cache: Any) -> None:
        self._probe = probe
        self._pools = pools
        self._tree_cache = tree_cache
        self._unread: dict[int, int] = {}  # by request, the length of a hit that no pass has read yet

    def note_allocation(self, slots: Tensor | None) -> None:
        """The allocator has handed out slots. Unless the scheduler asked, an external cache will load into them."""
        if slots is None or _called_by(_OWN_ALLOCATIONS):
            return
        pool = self._pools.full

        def on_host(loaded: Array) -> None:
            self._probe.record_pages(Kind.ALLOC, pool, 0, loaded[:: pool.page] // pool.page)
            self._probe.expect_load(pool, loaded)

        self._probe.source.d2h_queue.submit([slots], on_host)

    def note_hit(self, number: int, prefix_len: int) -> None:
        if prefix_len:
            self._unread[number] = prefix_len

    def forget(self, number: int) -> None:
        self._unread.pop(number, None)

    def take_hits(self, numbers: list[int], reqs: list[Any]) -> list[PrefixHit]:
        """Call before the pass: with overlap, the scheduler may change a row during it."""
        if not self._unread:
            return []
        rows = zip(numbers, reqs, strict=True)
        return [self.hit(number, req, self._unread.pop(number)) for number, req in rows if number in self._unread]

    def hit(self, number: int, req: Any, prefix_len: int) -> PrefixHit:
        return PrefixHit(number, req, self._pools.req_to_token[req.kv.req_pool_idx, :prefix_len].long())

    def identify(self, hit: PrefixHit) -> bool:
        """Returns False if the store has said that the load failed. SGLang then drops the output of the pass."""
        length = len(hit.slots)
        self._probe.add_tokens(hit.number, token_ids([hit.req], 0, 0, length))
        self._probe.load(hit.number, self._pools.full, hit.slots, range(length))
        if swa := self._pools.swa:
            first = swa.first_page(length) * swa.pool.page
            self._probe.load(hit.number, swa.pool, swa.translate(hit.slots[first:]), range(first, length))
        return not self._has_failed(hit.req)

    def _has_failed(self, req: Any) -> bool:
        linker = getattr(self._tree_cache, "linker", None)
        if linker is None:
            return False
        counter = linker.layer_done_counter
        layers = getattr(counter, "futures", {}).get(getattr(counter, "consumer_index", None), ())
        is_loading = req.rid in getattr(linker, "inflight_load_rids", ())
        return is_loading and any(layer.done() and layer.exception() for layer in layers)


def _called_by(functions: tuple[str, ...]) -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name not in functions:
        frame = frame.f_back
    return frame is not None
