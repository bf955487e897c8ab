"""Where to watch vLLM. Its scheduler and its workers may share a process, or each have one on any host."""

import functools
import os
import sys
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from vllm.version import __version__

from kvforensics.engines.vllm import arrivals
from kvforensics.engines.vllm.journal import Journal
from kvforensics.engines.vllm.runners import LegacyRunner, Runner
from kvforensics.engines.vllm.session import Session
from kvforensics.probe.hooks import Hook
from kvforensics.probe.points import Engine, point
from kvforensics.probe.source import connect, describe, report_unrecorded

_VLLM = Engine("vLLM", __version__, "0.29.0 or 0.35.0", "vllm.v1")
_INFO = {"engine": "vllm", "version": __version__, "torch": torch.__version__}
_SCHEDULER, _MANAGER = "core.sched.scheduler:Scheduler", "core.kv_cache_manager:KVCacheManager"
_BLOCKS, _WORKER = "core.block_pool:BlockPool", "worker.gpu_worker:Worker"
_RUNNER, _LEGACY = "worker.gpu.model_runner:GPUModelRunner", "worker.gpu_model_runner:GPUModelRunner"

_SCHEDULER_POINTS = [
    point(_SCHEDULER, "add_request", Journal.add_request, "request"),
    point(_SCHEDULER, "schedule", Journal.schedule),
    point(_SCHEDULER, "update_from_output", Journal.settle),
    point(_SCHEDULER, "finish_requests", Journal.settle),
    point(_SCHEDULER, "_free_request", Journal.free_request, "request"),
    point(_SCHEDULER, "_update_from_kv_xfer_finished", Journal.transfers_finished, "kv_connector_output"),
    point(_MANAGER, "allocate_slots", Journal.allocate_slots, "request"),
    point(_MANAGER, "free", Journal.free, "request"),
    point(_MANAGER, "pop_blocks_for_free", Journal.pop_blocks_for_free, "request"),
    point(_MANAGER, "remove_skipped_blocks", Journal.remove_skipped_blocks, "request_id"),
    point(
        "core.kv_cache_coordinator:KVCacheCoordinator",
        "allocate_new_computed_blocks",
        Journal.allocate_new_computed_blocks,
        *("request_id", "new_computed_blocks", "num_local_computed_tokens", "num_external_computed_tokens"),
    ),
    point(
        "core.single_type_kv_cache_manager:SingleTypeKVCacheManager",
        "_apply_cow",
        Journal.apply_cow,
        *("request_id", "block_idx", "source_block", "cow_block"),
    ),
    point(_BLOCKS, "get_new_blocks", Journal.get_new_blocks),
    point(_BLOCKS, "touch", Journal.touch, "blocks"),
    point(_BLOCKS, "free_blocks", Journal.free_blocks, "ordered_blocks"),
    point(_BLOCKS, "reset_prefix_cache", Journal.reset_prefix_cache),
]
_WORKER_POINTS = [
    point("worker.worker_base:WorkerWrapperBase", "execute_model", Session.receive_step, "scheduler_output"),
    point(_WORKER, "sleep", Session.sleep),
    point(_WORKER, "reload_weights", Session.update_weights),
    point(_WORKER, "finish_weight_update", Session.update_weights),
    point(_WORKER, "shutdown", Session.shutdown),
]
_NEWER_WORKER_POINTS = [
    point(_WORKER, "discard", Session.discard, "tags"),
    point(_WORKER, "set_kv_cache_reclaimable", Session.lend, "reclaimable"),
]
_RUNNERS: dict[str, tuple[type[Runner], list[list[Hook]]]] = {
    _RUNNER: (
        Runner,
        [
            point(
                _RUNNER,
                "execute_model",
                Session.execute_model_or_dummy,
                "scheduler_output",
                "intermediate_tensors",
                "dummy_run",
            ),
            point(_RUNNER, "update_requests", Session.update_requests, "scheduler_output"),
            point(_RUNNER, "prepare_attn", Session.prepare_attn, "input_batch"),
            point(_RUNNER, "prepare_dummy_attn", Session.prepare_attn, "input_batch"),
        ],
    ),
    _LEGACY: (
        LegacyRunner,
        [
            point(_LEGACY, "execute_model", Session.execute_model, "scheduler_output"),
            point(_LEGACY, "_dummy_run", Session.dummy_run),
            point(_LEGACY, "_update_states", Session.update_requests, "scheduler_output"),
            point(_LEGACY, "_get_slot_mappings", Session.get_slot_mappings),
            point(_LEGACY, "_build_attention_metadata", Session.build_attention_metadata),
        ],
    ),
}

# By each of the engine's objects that has a hook. None of these holds the engine's objects strongly.
_watchers: "weakref.WeakKeyDictionary[Any, Journal | Session]" = weakref.WeakKeyDictionary()
os.register_at_fork(after_in_child=_watchers.clear)


def refusal(scheduler: ModuleType) -> str | None:
    return _VLLM.refusal(_SCHEDULER_POINTS + _WORKER_POINTS + _RUNNERS[_RUNNER][1])


def install(module: ModuleType) -> None:
    """Many processes import these modules. Nothing more happens until one of them builds an engine or a cache."""
    if module.__name__ == "vllm.v1.engine.core":
        _after(module.EngineCore, "__init__", _start_scheduler)
        arrivals.watch(module.EngineCore)
    else:
        _after(module.WorkerWrapperBase, "initialize_from_config", _start_worker)


def _after(owner: Any, method: str, start: Callable[[Any], str | None]) -> None:
    """`start` returns why the engine cannot be recorded, if it cannot."""
    original = getattr(owner, method)

    @functools.wraps(original)
    def watched(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        try:
            why = start(self)
        except Exception as error:
            why = f"this set-up of vLLM {__version__} is unknown ({describe(error)})"
        if why:
            report_unrecorded("vllm", why)
        return result

    setattr(owner, method, watched)


@functools.cache
def _attach(side: str) -> str | None:
    points = {_SCHEDULER: _SCHEDULER_POINTS, _WORKER: _WORKER_POINTS}.get(side) or _RUNNERS[side][1]
    if why := _VLLM.refusal(points):
        return why
    _VLLM.attach(points + _NEWER_WORKER_POINTS * (side == _WORKER), lambda part: _watchers.get(part))
    return None


def _start_scheduler(core: Any) -> str | None:
    worker = getattr(core.model_executor, "driver_worker", None)
    neighbour = session if worker is not None and isinstance(session := _watchers.get(worker), Session) else None
    if why := _attach(_SCHEDULER):
        if neighbour:
            neighbour.stop()
        return why
    if source := connect(_INFO):
        scheduler, manager = core.scheduler, core.scheduler.kv_cache_manager
        journal = Journal(source, scheduler, _INFO, neighbour.replay if neighbour else None)
        parts = [scheduler, manager, manager.coordinator, manager.block_pool, *manager.coordinator.single_type_managers]
        _watchers.update(dict.fromkeys(parts, journal))
    return None


def _start_worker(wrapper: Any) -> str | None:
    runner = wrapper.worker.model_runner
    kind = next((owner for owner in _RUNNERS if _is_a(runner, owner)), None)
    if kind is None:
        return f"vLLM runs with {type(runner).__name__}, which is not modelled"
    if why := _attach(_WORKER) or _attach(kind):
        return why
    view = _RUNNERS[kind][0](runner)
    if mode := view.unmodelled():
        return f"vLLM runs with {mode}, which is not modelled"
    if source := connect(_INFO):
        _watchers.update(dict.fromkeys([wrapper, wrapper.worker, runner], Session(view, source, _INFO)))
    return None


def _is_a(runner: Any, owner: str) -> bool:
    """Without importing the runner that is not in use."""
    module, _, name = owner.partition(":")
    return isinstance(runner, getattr(sys.modules.get(f"{_VLLM.package}.{module}"), name, ()))
