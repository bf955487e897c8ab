"""The methods of Transformers that are hooked, and which session each of its objects belongs to."""

import functools
import os
import sys
import weakref
from collections.abc import Callable
from types import MethodType, ModuleType
from typing import Any

import transformers

from kvforensics.engines.common import source_info, wrap
from kvforensics.engines.transformers.session import Session
from kvforensics.errors import describe_error
from kvforensics.events.gap_reasons import GapReason
from kvforensics.events.model import Kind
from kvforensics.events.settings import Settings
from kvforensics.probe import hooks
from kvforensics.probe.device.buffers import device_buffers
from kvforensics.probe.hooks import Hook
from kvforensics.probe.transport.client import CollectorClient, report_unrecorded
from kvforensics.probe.transport.source import EventSource

_TESTED_VERSION = "5.27.1"
_INFO = source_info("transformers", transformers.__version__)

_PROCESSOR = "ContinuousBatchProcessor"
_MANAGER = "ContinuousBatchingManager"
_CACHE = "PagedAttentionCache"
_ALLOCATOR = "CacheAllocator"
_FULL_ALLOCATOR = "FullAttentionCacheAllocator"
_OFFLOADER = "OffloadingManager"
_MODULES = {
    _PROCESSOR: "continuous_api",
    _MANAGER: "continuous_api",
    "BackgroundThreadStatus": "continuous_api",
    "Scheduler": "scheduler",
    "ModelRunner": "model_runner",
    _OFFLOADER: "offloading_manager",
    _CACHE: "cache",
    "CachePool": "cache_allocators",
    _ALLOCATOR: "cache_allocators",
    _FULL_ALLOCATOR: "cache_allocators",
}
_HOOKS = [
    Hook(_PROCESSOR, "prepare_next_batch", (), Session.prepare_next_batch),
    # These four have no hook here. We rely on them in other ways.
    Hook(_FULL_ALLOCATOR, "allocate_cache_to_request", ("request_id", "past_length", "query_length"), None),
    Hook("CachePool", "get_free_blocks", ("index", "num_blocks"), None),
    Hook(_MANAGER, "_get_batch_processor", (), None),
    Hook("Scheduler", "clear_cancelled_requests", (), None),
    Hook(_PROCESSOR, "_handle_request_error", ("error", "state"), Session.handle_request_error),
    Hook(_PROCESSOR, "fail_all_requests", ("error",), Session.fail_all_requests),
    Hook(_PROCESSOR, "reset", (), Session.check_weights),
    Hook("BackgroundThreadStatus", "pause_and_wait", (), Session.pause_and_wait),
    Hook("ModelRunner", "run_one_warmup", ("model", "num_q_tokens", "max_kv_read"), Session.run_one_warmup),
    Hook("ModelRunner", "compute_batch", ("model", "batch_data"), Session.compute_batch),
    Hook("Scheduler", "add_waiting_request", ("state",), Session.add_waiting_request),
    Hook("Scheduler", "finish_request", ("request_id",), Session.finish_request),
    Hook(_ALLOCATOR, "acquire_prefix_blocks", ("request_id", "prefix_len", "block_ids"), Session.acquire_prefix),
    Hook(_ALLOCATOR, "free_blocks", ("request_id", "no_cache"), Session.free_blocks),
    Hook(_ALLOCATOR, "mark_complete_blocks", ("request_id", "token_ids", "new_new_blocks"), Session.mark_complete),
    Hook(_ALLOCATOR, "fork_blocks", ("source_request_id", "dest_request_id", "past_length"), Session.fork_blocks),
    Hook(_ALLOCATOR, "copy_blocks", ("source_block_ids", "dest_block_ids"), Session.copy_blocks),
    Hook("CachePool", "free_blocks", ("index", "block_ids"), Session.return_to_pool),
    Hook("CachePool", "allocate_sector", ("index",), Session.allocate_sector),
    Hook(_CACHE, "prepare_fork_request", ("src_state", "dst_req_ids", "copy_src_and_dst"), Session.prepare_fork),
    Hook(_OFFLOADER, "offload_requests", (), Session.offload_requests),
    Hook(_OFFLOADER, "_offload_to_cpu", ("victims", "victim_block_tables"), Session.offload_to_cpu),
    Hook(_OFFLOADER, "free_request_cpu_cache", ("state",), Session.free_request_cpu_cache),
]
_RESTORE = Hook(_OFFLOADER, "restore_scheduled_requests", ("requests_in_batch",), Session.restore_scheduled_requests)

_sessions: "weakref.WeakKeyDictionary[Any, Session]" = weakref.WeakKeyDictionary()  # by each hooked object
_clients: "weakref.WeakKeyDictionary[Any, CollectorClient]" = weakref.WeakKeyDictionary()  # by scheduler
_used_before_fork: "weakref.WeakSet[Any]" = weakref.WeakSet()


def _classes(package: ModuleType) -> dict[str, Any]:
    modules = {name: sys.modules.get(f"{package.__name__}.{module}") for name, module in _MODULES.items()}
    return {name: getattr(module, name, None) for name, module in modules.items()}


def refusal(package: ModuleType) -> str | None:
    """Why this release cannot be hooked, if it cannot."""
    if changed := hooks.changed_hooks(_classes(package), [*_HOOKS, _RESTORE]):
        return GapReason.RELEASE_UNSUPPORTED.message(
            engine="Transformers", version=transformers.__version__, method=changed[0], tested_versions=_TESTED_VERSION
        )
    return None


def install(package: ModuleType) -> None:
    if why := refusal(package):
        # Not at once: every `import transformers` gets here, also in programs that serve with another engine.
        wrap(package.ContinuousBatchingManager, "__init__", functools.partial(_report_and_init, why))
        return
    classes = _classes(package)
    for hook in _HOOKS:
        if hook.watch:
            hooks.attach(classes[hook.owner], hook, _find_session)
    hooks.attach_always(classes[_MANAGER], "_get_batch_processor", lambda manager: device_buffers(manager.model.device))
    hooks.attach_always(classes[_PROCESSOR], "prepare_next_batch", _poll_collector)
    hooks.attach_always(classes["Scheduler"], "add_waiting_request", _note_request)
    os.register_at_fork(after_in_child=_forget_parent)
    settings = Settings.from_environment()
    if settings and settings.guard:
        from kvforensics.engines.transformers.guard import hooks as guard_hooks

        guard_hooks.install(settings, _find_session)


def _find_session(hooked: Any) -> Session | None:
    return None if hooked is None else _sessions.get(hooked)


def _report_and_init(why: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    report_unrecorded("transformers", why)
    original(*args, **kwargs)


def _forget_parent() -> None:
    _used_before_fork.update(_clients)
    _sessions.clear()
    _clients.clear()


def _poll_collector(processor: Any) -> None:
    """The client is made at the loop's first iteration, so a processor that only sizes the cache never gets one."""
    client = _clients.get(processor.scheduler)
    if client is None:
        current: list[Session] = []  # this client's session, while it has one
        start = functools.partial(_start_session, weakref.ref(processor), current)
        client = CollectorClient(_INFO, start, functools.partial(_end_session, current))
        _clients[processor.scheduler] = client
        # Some hooked objects belong to the manager, and would keep our views of the cache alive after the processor.
        weakref.finalize(processor, client.close)
    client.poll()


def _note_request(scheduler: Any, state: Any) -> None:
    if client := _clients.get(scheduler):
        client.served = True


def _start_session(processor_ref: "weakref.ref[Any]", current: list[Session], source: EventSource) -> None:
    processor: Any = processor_ref()
    cache = processor.cache
    allocators = list(cache.cache_allocators.values())
    source.warm |= processor.scheduler in _used_before_fork
    source.warm |= any(allocator.block_table or allocator.ledger.block_to_hash for allocator in allocators)
    if processor.offloading_manager._cpu_pool is not None:
        _hook_restoring(processor.offloading_manager.__class__)
    current.append(Session(source, processor, _hook_allocations))
    hooked = [cache, cache.pool, processor.scheduler, processor.model_runner, processor.offloading_manager, *allocators]
    _sessions.update(dict.fromkeys([processor, processor.background_thread_status, *hooked], current[0]))


def _end_session(current: list[Session]) -> None:
    for hooked, session in list(_sessions.items()):
        if session in current:
            del _sessions[hooked]
    current.clear()


@functools.cache
def _hook_restoring(offloader_class: Any) -> None:
    """The engine calls this method at every step, so it is hooked only once an engine has a CPU pool."""
    hooks.attach(offloader_class, _RESTORE, _find_session)


def _hook_allocations(pool: Any) -> None:
    """Hook `get_free_blocks` on this pool alone, until it has no free block left.

    The engine calls it for every request at every step, nearly always for no block. If a sector is one block, as with
    a single kind of layer, the pool has free blocks only briefly: it takes sectors just before it hands them out.
    """
    pool.get_free_blocks = MethodType(_hooked_get_free_blocks(type(pool).get_free_blocks), pool)


@functools.cache
def _hooked_get_free_blocks(original: Callable[..., Any]) -> Callable[..., Any]:
    """With larger sectors this does run for every request, so it is the thinnest possible wrapper."""

    @functools.wraps(original)
    def get_free_blocks(self: Any, index: int, num_blocks: int) -> Any:
        blocks = original(self, index, num_blocks)
        if blocks:
            _record_allocation(self, blocks)
        return blocks

    return get_free_blocks


def _record_allocation(pool: Any, blocks: list[int]) -> None:
    session = _sessions.get(pool)
    if session is None or not session.source.link.open:
        vars(pool).pop("get_free_blocks", None)
        return
    try:
        if caller := hooks.caller_locals("allocate_cache_to_request"):  # a fork's blocks have their own hook
            session.record_blocks(Kind.ALLOC, caller["self"], caller["request_id"], blocks)
        if max(pool.blocks_per_sector) == 1 and not any(pool._free_blocks):
            vars(pool).pop("get_free_blocks", None)
    except Exception as error:
        session.source.fail(GapReason.HOOK_FAILED.message(method="get_free_blocks", error=describe_error(error)))
