"""Whether the adapter can record a running scheduler. A mode that it cannot record is called *unmodelled*.

SGLang rewrites its flags as it starts: a model turns `--enable-prefill-cp` into a size, and a draft model turns `NEXTN`
into another algorithm. So this asks the objects that it has built, and accepts only the classes listed here.
"""

from collections.abc import Iterator
from typing import Any

from kvforensics.engines.sglang import layout, modes

# By exact class: FROZEN_KV_MTP's worker is a subclass of EAGLE's, and its drafts attend to the target's cache.
_CLASSES = {
    "worker": ("TpModelWorker",),
    "model runner": ("ModelRunner",),
    "speculative worker": ("EAGLEWorkerV2", "StandaloneWorkerV2", "NGRAMWorker"),
    "prefix cache": ("UnifiedRadixCache", "RadixCache", "ChunkCache", "SWAChunkCache"),
    "request table": (
        "ReqToTokenPool",
        "DecodeReqToTokenPool",
        "HybridReqToTokenPool",
        "HybridMambaDecodeReqToTokenPool",
    ),
    "allocator": ("TokenToKVPoolAllocator", "PagedTokenToKVPoolAllocator", "SWATokenToKVPoolAllocator"),
    "cache": ("MHATokenToKVPool", "MLATokenToKVPool", "DSATokenToKVPool"),
    "state cache": ("MambaPool",),
}


def unmodelled_mode(scheduler: Any) -> str | None:
    """The first thing in use that is not modelled."""
    for check in (_parallelism, _settings, _classes, _layouts):
        for mode in check(scheduler):
            return mode
    return None


def _parallelism(scheduler: Any) -> Iterator[str]:
    """A rank must hold all layers and all positions of its requests. Only heads and requests may be sharded."""
    parallel = layout.parallel_state(scheduler)
    if parallel.pp_size != 1:
        yield "pipeline parallelism"
    if parallel.attn_tp_size * parallel.attn_dp_size != parallel.tp_size or parallel.attn_dcp_size != 1:
        yield "context parallelism"


def _settings(scheduler: Any) -> Iterator[str]:
    """Some modes have no class of their own. `server_args` itself keeps the flags as they were given."""
    yield from modes.unmodelled_modes(scheduler.server_args.resolved_dict().get)


def _classes(scheduler: Any) -> Iterator[str]:
    for role, component in _components(scheduler):
        if component is not None and type(component).__name__ not in _CLASSES[role]:
            yield f"the {role} {type(component).__name__}"


def _components(scheduler: Any) -> Iterator[tuple[str, Any]]:
    """Lazily, so that an object's attributes are read only once its class has been accepted."""
    yield "worker", scheduler.tp_worker
    yield "model runner", scheduler.tp_worker.model_runner
    yield "speculative worker", scheduler.draft_worker
    yield "request table", scheduler.req_to_token_pool
    yield "allocator", scheduler.token_to_kv_pool_allocator
    caches = layout.engine_caches(scheduler)
    yield "cache", caches.full
    yield "cache", caches.swa
    yield "state cache", caches.mamba
    yield "prefix cache", scheduler.tree_cache


def _layouts(scheduler: Any) -> Iterator[str]:
    full, swa, mamba = layout.engine_caches(scheduler)
    if scheduler.enable_unified_memory:
        yield "unified memory"
    if scheduler.model_config.is_encoder_decoder:
        yield "an encoder-decoder model"
    for cache in (full, swa):
        if getattr(cache, "use_hnd", False):
            yield "a cache laid out head by head"
        if getattr(cache, "index_kpool", 1) > 1 or getattr(cache, "use_fp4_indexer", False):
            yield "an indexer that pools or packs its keys"
    allocator_state = getattr(scheduler.token_to_kv_pool_allocator, "state", None)
    if swa is not None and (mamba is not None or allocator_state is not None):
        yield "recurrent state beside a sliding window"
    if mamba is not None and scheduler.draft_worker is not None:
        yield "recurrent state and speculative decoding"
    if mamba is not None and scheduler.enable_hierarchical_cache:
        yield "recurrent state and the host tier"
