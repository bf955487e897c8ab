"""Whether the adapter can record a running scheduler. A mode that it cannot record is called *unmodelled*.

SGLang rewrites its flags as it starts: a model turns `--enable-prefill-cp` into a size, and a draft model turns `NEXTN`
into another algorithm. So this asks the objects that it has built, and accepts only the classes listed here.
"""

import sys
from collections.abc import Iterator
from typing import Any

from kvforensics.engines.modes import Setup, Trait, refused
from kvforensics.engines.sglang import layout, modes, stores
from kvforensics.engines.sglang.pooled import deepseek_v4
from kvforensics.engines.sglang.pooled.recorder import is_deepseek_v4

# By exact class, as a subclass may use the cache in another way.
_CLASSES = {
    "worker": ("TpModelWorker",),
    "model runner": ("ModelRunner",),
    "speculative worker": ("EAGLEWorkerV2", "StandaloneWorkerV2", "NGRAMWorker", "FrozenKVMTPWorkerV2"),
    "prefix cache": ("UnifiedRadixCache", "RadixCache", "ChunkCache", "SWAChunkCache", *stores.EXTERNAL_CACHES),
    "request table": (
        "ReqToTokenPool",
        "DecodeReqToTokenPool",
        "HybridReqToTokenPool",
        "HybridMambaDecodeReqToTokenPool",
    ),
    "allocator": ("TokenToKVPoolAllocator", "PagedTokenToKVPoolAllocator", "SWATokenToKVPoolAllocator"),
    "cache": (
        "MHATokenToKVPool",
        "MLATokenToKVPool",
        "DSATokenToKVPool",
        "DeepSeekV4TokenToKVPool",
        "DeepSeekV4SingleKVPool",
    ),
    "state cache": ("MambaPool",),
}


def unmodelled_mode(scheduler: Any) -> str | None:
    """The first thing in use that is not modelled."""
    for check in (_settings, _classes, _layouts):
        for mode in check(scheduler):
            return mode
    return None


def _resolved(scheduler: Any) -> dict[str, Any]:
    """`server_args` itself keeps the flags as they were given. The sizes are those of the process groups."""
    parallel = layout.parallel_state(scheduler)
    return {
        **scheduler.server_args.resolved_dict(),
        "pp_size": parallel.pp_size,
        "attn_cp_size": parallel.tp_size // (parallel.attn_tp_size * parallel.attn_dp_size),
        "dcp_size": parallel.attn_dcp_size,
    }


def _refused(settings: dict[str, Any], traits: list[Trait]) -> list[str]:
    return refused(modes.MODES, Setup(settings.get, traits, sys.modules["sglang"].__version__))


def _settings(scheduler: Any) -> Iterator[str]:
    """Before the classes, as a mode's name says more than that of its class."""
    yield from _refused(_resolved(scheduler), [])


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
    """The modes that only the caches show, once their classes have been accepted."""
    full, swa, mamba = layout.engine_caches(scheduler)
    settings = _resolved(scheduler) | {"enable_unified_memory": scheduler.enable_unified_memory}
    for name in ("use_hnd", "use_fp4_indexer"):
        settings[name] = any(getattr(cache, name, False) for cache in (full, swa))
    settings["post_verify_graphs"] = getattr(scheduler.draft_worker, "_post_verify_graphs", None) is not None
    linear_backend = getattr(scheduler.tp_worker.model_runner.attn_backend, "linear_attn_backend", None)
    settings["fused_accept_state"] = getattr(linear_backend, "accept_count", None) is not None
    allocator_state = getattr(scheduler.token_to_kv_pool_allocator, "state", None)
    settings["other_compressed_layout"] = is_deepseek_v4(full) and not deepseek_v4.has_default_layout(full)
    if swa is not None and mamba is None and allocator_state is not None:
        yield "recurrent state that the request table does not hold"
    traits = {
        Trait.WINDOW: swa is not None,
        Trait.RECURRENT: mamba is not None,
        Trait.POOLED: is_deepseek_v4(full),
        Trait.POOLED_INDEXER: getattr(full, "index_kpool", 1) > 1,
        Trait.ENCODER_DECODER: scheduler.model_config.is_encoder_decoder,
    }
    yield from _refused(settings, [trait for trait, is_present in traits.items() if is_present])
