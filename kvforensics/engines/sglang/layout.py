"""Where SGLang keeps its KV: in which tensors, and on which rank."""

import hashlib
import socket
import sys
from typing import Any, NamedTuple

import torch

from kvforensics.engines.sglang import decode_cp
from kvforensics.engines.sglang.pooled import deepseek_v4
from kvforensics.engines.sglang.pooled.recorder import PooledRecorder, is_deepseek_v4, pools_tokens
from kvforensics.engines.sglang.pooled.tables import values_and_scales
from kvforensics.engines.sglang.swa import SWATracker
from kvforensics.events.raw_step import UnknownLayout
from kvforensics.probe.cache.layered import LayeredKV
from kvforensics.probe.cache.pool import KVPool
from kvforensics.probe.probe import Probe
from kvforensics.probe.ranks import Rank
from kvforensics.probe.step.recurrent_state import RecurrentStateRecorder, state_pool

_SCALE_BYTES = 4


class EngineCaches(NamedTuple):
    """SGLang's own pool objects. `swa` and `mamba` are None where the model has none."""

    full: Any
    swa: Any
    mamba: Any


def engine_caches(scheduler: Any) -> EngineCaches:
    cache = scheduler.token_to_kv_pool_allocator.get_kvcache()
    if type(cache).__name__ == "SWAKVPool":
        mamba = getattr(scheduler.req_to_token_pool, "mamba_pool", None)
        return EngineCaches(cache.full_kv_pool, cache.swa_kv_pool, mamba)
    if is_deepseek_v4(cache):
        return EngineCaches(cache, cache.swa_kv_pool, None)
    if type(cache).__name__ == "HybridLinearKVPool":
        return EngineCaches(cache.full_kv_pool, None, cache.mamba_pool)
    return EngineCaches(cache, None, None)


class DevicePools:
    """Adds a pool to the probe for each of the engine's caches on the device."""

    def __init__(self, probe: Probe, scheduler: Any, rank: Rank) -> None:
        self.req_to_token: torch.Tensor = scheduler.req_to_token_pool.req_to_token
        self.rank = rank
        caches = engine_caches(scheduler)
        full = device_pool(rank.pool_name(), caches.full, scheduler.model_config.context_len)
        self.full = probe.add_pool(decode_cp.sharded_pool(full, parallel_state(scheduler)))
        self.by_cache_id = {id(caches.full): self.full}
        self.swa: SWATracker | None = None
        self.mamba: RecurrentStateRecorder | None = None
        if caches.swa is not None:
            window_size = scheduler.tp_worker.model_runner.sliding_window_size
            pool = probe.add_pool(device_pool(rank.pool_name("window"), caches.swa, window_size))
            mapping = scheduler.token_to_kv_pool_allocator.full_to_swa_index_mapping
            self.swa = SWATracker(probe, self.by_cache_id.setdefault(id(caches.swa), pool), mapping, window_size)
        if caches.mamba is not None:
            pool = probe.add_pool(_mamba_pool(rank.pool_name("state"), caches.mamba))
            self.by_cache_id[id(caches.mamba)] = pool
            self.mamba = probe.recurrent_state_recorder(pool)
        self.pooled: PooledRecorder | None = None
        if pools_tokens(caches.full):
            self.pooled = PooledRecorder(probe, caches.full, rank, self.swa)


def device_pool(name: str, cache: Any, context_length: int) -> KVPool:
    """The first page is padding."""
    page = cache.page_size
    size = cache.size
    if is_deepseek_v4(cache):
        size = cache.full_size  # its `size` is the window's
        kv = deepseek_v4.compressed_bytes(cache, size // page + 1)
    elif type(cache).__name__ == "DeepSeekV4SingleKVPool":
        page = cache.global_page_size  # the allocator's, which some GPUs split
        kv = deepseek_v4.window_bytes(cache)
    elif type(cache).__name__ == "DSATokenToKVPool":
        kv = _dsa_bytes(cache, page)
    elif type(cache).__name__ == "MLATokenToKVPool":
        kv = LayeredKV([[layer] for layer in cache.kv_buffer], cache.dtype)
    else:
        kv = LayeredKV(list(zip(cache.k_buffer, cache.v_buffer, strict=True)), cache.dtype)
    if kv.shape[0] != size + page:
        raise UnknownLayout
    return KVPool(name, kv.shape[0], page, page, kv, trash=0, usable_slots=size, context_length=context_length)


def _dsa_bytes(cache: Any, page: int) -> LayeredKV:
    """As bytes, since fp8 latents have their scales inline. An indexer may pool several tokens in one key."""
    num_keys = page // getattr(cache, "index_kpool", 1)
    latents = [layer.view(torch.uint8) for layer in cache.kv_buffer if len(layer) == cache.size + page]
    indexers = [layer.view(torch.uint8) for layer in cache.index_k_with_scale_buffer if len(layer)]
    if any(layer.shape[1] != num_keys * (cache.index_head_dim + _SCALE_BYTES) for layer in indexers):
        raise UnknownLayout
    parts = [
        part for layer in indexers for part in values_and_scales(layer, num_keys, cache.index_head_dim, _SCALE_BYTES)
    ]
    return LayeredKV([latents], torch.uint8, parts, page)


def _mamba_pool(name: str, cache: Any) -> KVPool:
    states = [state for state in (*cache.mamba_cache.conv, cache.mamba_cache.temporal) if state.numel()]
    return state_pool(name, states[0].shape[1], [layer for state in states for layer in state])


def parallel_state(scheduler: Any) -> Any:
    """The sizes of the process groups that were built, and this rank's place in each."""
    return getattr(scheduler, "ps", None) or sys.modules[type(scheduler).__module__].get_parallel()


def rank_of(scheduler: Any) -> Rank:
    parallel = parallel_state(scheduler)
    replica = parallel.attn_dp_rank if parallel.attn_dp_size > 1 else parallel.dp_rank
    address = scheduler.server_args.dist_init_addr or f"{socket.gethostname()}:{scheduler.server_args.port}"
    role = scheduler.disaggregation_mode.value
    server = hashlib.blake2b(f"{address} {role} {replica}".encode(), digest_size=8).hexdigest()
    return Rank(
        "kv" if role == "null" else role,
        server,
        replica,
        tensor_rank=parallel.attn_tp_rank,
        tensor_ranks=parallel.attn_tp_size,
        stage=parallel.pp_rank,
        stages=parallel.pp_size,
        context_rank=parallel.attn_cp_rank,
        context_ranks=parallel.attn_cp_size,
    )
