"""Where to watch Transformers, and which session each of its objects belongs to."""

import functools
import os
import sys
import weakref
from types import ModuleType
from typing import Any

import torch
import transformers

from kvforensics.engines.transformers.session import Session
from kvforensics.probe import hooks
from kvforensics.probe.device.buffers import device_buffers
from kvforensics.probe.hooks import Hook
from kvforensics.probe.transport.client import CollectorClient, report_unrecorded
from kvforensics.probe.transport.link import open_links
from kvforensics.probe.transport.source import EventSource, describe_error

TESTED_VERSION = "5.27.1"

_PROCESSOR, _ALLOCATOR, _OFFLOADER = "ContinuousBatchProcessor", "CacheAllocator", "OffloadingManager"
_HOMES = {
    _PROCESSOR: "continuous_api",
    "ContinuousBatchingManager": "continuous_api",
    "BackgroundThreadStatus": "continuous_api",
    "Scheduler": "scheduler",
    "ModelRunner": "model_runner",
    _OFFLOADER: "offloading_manager",
    "PagedAttentionCache": "cache",
    "CachePool": "cache_allocators",
    _ALLOCATOR: "cache_allocators",
    "FullAttentionCacheAllocator": "cache_allocators",
}
_START = Hook(_PROCESSOR, "prepare_next_batch", (), Session.prepare_next_batch)
_ALLOCATE = Hook(
    "FullAttentionCacheAllocator", "allocate_cache_to_request", ("request_id", "past_length", "query_length"), None
)
_TAKE = Hook("CachePool", "get_free_blocks", ("index", "num_blocks"), None)
_SIZE = Hook("ContinuousBatchingManager", "_get_batch_processor", (), None)
_HOOKS = [
    Hook(_PROCESSOR, "_generation_step", ("model",), Session.generation_step),
    Hook(_PROCESSOR, "_handle_request_error", ("error", "state"), Session.handle_request_error),
    Hook(_PROCESSOR, "fail_all_requests", ("error",), Session.fail_all_requests),
    Hook(_PROCESSOR, "reset", (), Session.weights_may_change),
    Hook("BackgroundThreadStatus", "pause_and_wait", (), Session.weights_may_change),
    Hook("ModelRunner", "compute_batch", ("model", "batch_data"), Session.compute_batch),
    Hook("Scheduler", "add_waiting_request", ("state",), Session.add_waiting_request),
    Hook("Scheduler", "finish_request", ("request_id",), Session.finish_request),
    Hook("Scheduler", "clear_cancelled_requests", (), Session.clear_cancelled_requests),
    Hook(_ALLOCATOR, "acquire_prefix_blocks", ("request_id", "prefix_len", "block_ids"), Session.acquire_prefix_blocks),
    Hook(_ALLOCATOR, "free_blocks", ("request_id", "no_cache"), Session.free_blocks),
    Hook(
        _ALLOCATOR, "mark_complete_blocks", ("request_id", "token_ids", "new_new_blocks"), Session.mark_complete_blocks
    ),
    Hook(_ALLOCATOR, "fork_blocks", ("source_request_id", "dest_request_id", "past_length"), Session.fork_blocks),
    Hook(_ALLOCATOR, "copy_blocks", ("source_block_ids", "dest_block_ids"), Session.copy_blocks),
    Hook("CachePool", "free_blocks", ("index", "block_ids"), Session.return_to_pool),
    Hook("CachePool", "allocate_sector", ("index",), Session.allocate_sector),
    Hook(
        "PagedAttentionCache",
        "prepare_fork_request",
        ("src_state", "dst_req_ids", "copy_src_and_dst"),
        Session.prepare_fork_request,
    ),
    Hook(_OFFLOADER, "offload_requests", (), Session.offload_requests),
    Hook(_OFFLOADER, "_offload_to_cpu", ("victims", "victim_block_tables"), Session.offload_to_cpu),
    Hook(_OFFLOADER, "restore_scheduled_requests", ("requests_in_batch",), Session.restore_scheduled_requests),
    Hook(_OFFLOADER, "free_all_waiting_cpu_caches", (), Session.free_all_waiting_cpu_caches),
]

_INFO = {"engine": "transformers", "version": transformers.__version__, "torch": torch.__version__}
_sessions: "weakref.WeakKeyDictionary[Any, Session]" = weakref.WeakKeyDictionary()
_lines: "weakref.WeakKeyDictionary[Any, CollectorClient]" = weakref.WeakKeyDictionary()  # by scheduler
_used_before_fork: "weakref.WeakSet[Any]" = weakref.WeakSet()


def _classes(package: ModuleType) -> dict[str, Any]:
    return {name: getattr(sys.modules.get(f"{package.__name__}.{home}"), name, None) for name, home in _HOMES.items()}


def refusal(package: ModuleType) -> str | None:
    if moved := hooks.changed_hooks(_classes(package), [_START, _ALLOCATE, _TAKE, _SIZE, *_HOOKS]):
        return (
            f"Transformers {transformers.__version__} is not supported, as {moved[0]} has changed; use {TESTED_VERSION}"
        )
    return None


def install(package: ModuleType) -> None:
    if why := refusal(package):
        _report_when_used(package.ContinuousBatchingManager, why)
        return
    owners = _classes(package)
    for hook in (_START, *_HOOKS):
        hooks.attach(owners[hook.owner], hook, lambda part: None if part is None else _sessions.get(part))
    _watch_allocation(owners[_TAKE.owner])
    hooks.attach_always(owners[_SIZE.owner], _SIZE.method, _reserve)
    hooks.attach_always(owners[_PROCESSOR], _START.method, _turn)
    hooks.attach_always(owners["Scheduler"], "add_waiting_request", _note_request)
    os.register_at_fork(after_in_child=_forget_parent)


def _report_when_used(manager: Any, why: str) -> None:
    """Every `import transformers` gets here, also in programs that serve with another engine."""
    start = manager.__init__

    @functools.wraps(start)
    def reporting(*args: Any, **kwargs: Any) -> None:
        report_unrecorded("transformers", why)
        start(*args, **kwargs)

    manager.__init__ = reporting


def _forget_parent() -> None:
    _used_before_fork.update(_lines)
    _sessions.clear()
    _lines.clear()


def _turn(processor: Any) -> None:
    """A line starts with the first turn of the loop. The processor that only sizes the cache never gets one."""
    if (line := _lines.get(processor.scheduler)) is None:
        begun: list[Session] = []
        begin = functools.partial(_begin, weakref.ref(processor), begun)
        line = _lines[processor.scheduler] = CollectorClient(_INFO, begin, functools.partial(_end, begun))
        # Some parts belong to the manager, and would keep our views of the cache alive after the engine let go of it.
        weakref.finalize(processor, line.close)
    line.turn()


def _note_request(scheduler: Any, state: Any) -> None:
    if line := _lines.get(scheduler):
        line.served = True


def _begin(its_processor: "weakref.ref[Any]", begun: list[Session], source: EventSource) -> None:
    processor: Any = its_processor()
    cache, scheduler = processor.cache, processor.scheduler
    allocators = list(cache.cache_allocators.values())
    source.warm |= scheduler in _used_before_fork
    source.warm |= any(each.block_table or each.ledger.block_to_hash for each in allocators)
    begun.append(Session(source, processor))
    parts = [cache, cache.pool, scheduler, processor.model_runner, processor.offloading_manager, *allocators]
    _sessions.update(dict.fromkeys([processor, processor.background_thread_status, *parts], begun[0]))


def _end(begun: list[Session]) -> None:
    for part in [part for part, session in list(_sessions.items()) if session in begun]:
        del _sessions[part]
    begun.clear()


def _reserve(manager: Any) -> None:
    device_buffers(manager.model.device)


def _watch_allocation(owner: Any) -> None:
    """The engine calls this for every request at every step, so it gets a wrapper as thin as can be."""
    original = owner.get_free_blocks

    @functools.wraps(original)
    def get_free_blocks(self: Any, index: int, num_blocks: int) -> Any:
        blocks = original(self, index, num_blocks)
        if blocks and open_links and (session := _sessions.get(self)) and session.source.link.open:
            try:
                if caller := hooks.caller_locals(_ALLOCATE.method):  # a fork's blocks have a hook of their own
                    session.allocated(caller["self"], caller["request_id"], blocks)
            except Exception as error:
                session.source.fail(f"the hook on get_free_blocks failed ({describe_error(error)})")
        return blocks

    owner.get_free_blocks = get_free_blocks
