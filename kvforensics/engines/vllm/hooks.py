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

from kvforensics.engines.vllm import allow_list, arrivals
from kvforensics.engines.vllm.follower import Follower
from kvforensics.engines.vllm.journal import ATTRIBUTE, Journal
from kvforensics.engines.vllm.runners import LegacyRunner, Runner
from kvforensics.engines.vllm.session import Session
from kvforensics.probe import hooks
from kvforensics.probe.device.buffers import device_buffers
from kvforensics.probe.hook_points import EngineRelease, hook_point
from kvforensics.probe.hooks import Hook
from kvforensics.probe.transport.client import CollectorClient, report_unrecorded
from kvforensics.probe.transport.source import EventSource, describe_error

_VLLM = EngineRelease("vLLM", __version__, "0.29.0 or 0.35.0", "vllm.v1")
_INFO = {"engine": "vllm", "version": __version__, "torch": torch.__version__}
_SCHEDULER, _MANAGER = "core.sched.scheduler:Scheduler", "core.kv_cache_manager:KVCacheManager"
_BLOCKS, _WORKER = "core.block_pool:BlockPool", "worker.gpu_worker:Worker"
_RUNNER, _LEGACY = "worker.gpu.model_runner:GPUModelRunner", "worker.gpu_model_runner:GPUModelRunner"

_SCHEDULER_POINTS = [
    hook_point(_SCHEDULER, "add_request", Journal.add_request, "request"),
    hook_point(_SCHEDULER, "schedule", Journal.schedule),
    hook_point(_SCHEDULER, "update_from_output", Journal.settle),
    hook_point(_SCHEDULER, "finish_requests", Journal.settle),
    hook_point(_SCHEDULER, "_free_request", Journal.free_request, "request"),
    hook_point(_SCHEDULER, "_update_from_kv_xfer_finished", Journal.transfers_finished, "kv_connector_output"),
    hook_point(_MANAGER, "allocate_slots", None, "request"),  # the hooks on the block pool look for it
    hook_point(_MANAGER, "free", Journal.free, "request"),
    hook_point(_MANAGER, "pop_blocks_for_free", Journal.pop_blocks_for_free, "request"),
    hook_point(_MANAGER, "remove_skipped_blocks", Journal.remove_skipped_blocks, "request_id"),
    hook_point(
        "core.kv_cache_coordinator:KVCacheCoordinator",
        "allocate_new_computed_blocks",
        Journal.allocate_new_computed_blocks,
        *("request_id", "new_computed_blocks", "num_local_computed_tokens", "num_external_computed_tokens"),
    ),
    hook_point(
        "core.single_type_kv_cache_manager:SingleTypeKVCacheManager",
        "_apply_cow",
        Journal.apply_cow,
        *("request_id", "block_idx", "source_block", "cow_block"),
    ),
    hook_point(_BLOCKS, "get_new_blocks", Journal.get_new_blocks),
    hook_point(_BLOCKS, "touch", Journal.touch, "blocks"),
    hook_point(_BLOCKS, "free_blocks", Journal.free_blocks, "ordered_blocks"),
    hook_point(_BLOCKS, "reset_prefix_cache", Journal.reset_prefix_cache),
]
_WRAPPER = hook_point("worker.worker_base:WorkerWrapperBase", "execute_model", None, "scheduler_output")
_WORKER_POINTS = [
    hook_point(_WORKER, "sleep", Session.sleep),
    hook_point(_WORKER, "reload_weights", Session.update_weights),
    hook_point(_WORKER, "finish_weight_update", Session.update_weights),
    hook_point(_WORKER, "shutdown", Session.shutdown),
]
_NEWER_WORKER_POINTS = [
    hook_point(_WORKER, "discard", Session.discard, "tags"),
    hook_point(_WORKER, "set_kv_cache_reclaimable", Session.lend, "reclaimable"),
]
_RUNNERS: dict[str, tuple[type[Runner], list[list[Hook]]]] = {
    _RUNNER: (
        Runner,
        [
            hook_point(
                _RUNNER,
                "execute_model",
                Session.execute_model_or_dummy,
                "scheduler_output",
                "intermediate_tensors",
                "dummy_run",
            ),
            hook_point(_RUNNER, "update_requests", Session.update_requests, "scheduler_output"),
            hook_point(_RUNNER, "prepare_attn", Session.prepare_attn, "input_batch"),
            hook_point(_RUNNER, "prepare_dummy_attn", Session.prepare_attn, "input_batch"),
        ],
    ),
    _LEGACY: (
        LegacyRunner,
        [
            hook_point(_LEGACY, "execute_model", Session.execute_model, "scheduler_output"),
            hook_point(_LEGACY, "_dummy_run", Session.dummy_run),
            hook_point(_LEGACY, "_update_states", Session.update_requests, "scheduler_output"),
            hook_point(_LEGACY, "_get_slot_mappings", Session.get_slot_mappings),
            hook_point(_LEGACY, "_build_attention_metadata", Session.build_attention_metadata),
        ],
    ),
}

# By each of the engine's objects that has a hook. None of these holds the engine's objects strongly.
_watchers: "weakref.WeakKeyDictionary[Any, Journal | Session]" = weakref.WeakKeyDictionary()
# These last through standby: a line by its scheduler, and a follower by its worker's wrapper and its runner.
_lines: "weakref.WeakKeyDictionary[Any, CollectorClient]" = weakref.WeakKeyDictionary()
_followers: "weakref.WeakKeyDictionary[Any, Follower]" = weakref.WeakKeyDictionary()
for _inherited in (_watchers, _lines, _followers):
    os.register_at_fork(after_in_child=_inherited.clear)


def refusal(scheduler: ModuleType) -> str | None:
    return _VLLM.refusal(_SCHEDULER_POINTS + [_WRAPPER] + _WORKER_POINTS + _RUNNERS[_RUNNER][1])


def install(module: ModuleType) -> None:
    """Many processes import these modules. Nothing more happens until one of them builds an engine or a cache."""
    if module.__name__ == "vllm.v1.engine.core":
        _after(module.EngineCore, "__init__", _start_scheduler)
        arrivals.watch(module.EngineCore)
    else:
        _after(module.WorkerWrapperBase, "init_device", _reserve)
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
            why = f"this set-up of vLLM {__version__} is unknown ({describe_error(error)})"
        if why:
            report_unrecorded("vllm", why)
        return result

    setattr(owner, method, watched)


@functools.cache
def _attach(side: str) -> str | None:
    points = {_SCHEDULER: _SCHEDULER_POINTS, _WORKER: _WORKER_POINTS}.get(side) or _RUNNERS[side][1]
    if why := _VLLM.refusal([_WRAPPER] * (side == _WORKER) + points):
        return why
    _VLLM.attach(points + _NEWER_WORKER_POINTS * (side == _WORKER), _watchers.get)
    owner = _VLLM.find(_WRAPPER[0].owner if side == _WORKER else side)
    if side == _SCHEDULER:
        hooks.attach_always(owner, "add_request", _turn)
        hooks.attach_always(owner, "schedule", _turn)
        hooks.attach_always(owner, "schedule", _mark, after=True)
    else:
        follow = Follower.expect_journal if side == _WORKER else Follower.step
        hooks.attach_always(owner, "execute_model", functools.partial(_before_step, follow))
    return None


def _turn(scheduler: Any, *_: Any, **__: Any) -> None:
    if line := _lines.get(scheduler):
        line.turn()


def _mark(output: Any) -> None:
    """So that a worker can tell a scheduler on standby from one outside `capture`."""
    vars(output).setdefault(ATTRIBUTE, None)


def _before_step(follow: Callable[[Follower, Any], None], part: Any, scheduler_output: Any, *_: Any, **__: Any) -> None:
    if follower := _followers.get(part):
        follow(follower, scheduler_output)


def _watch(parts: "weakref.WeakSet[Any]", watcher: Journal | Session | None) -> None:
    for part in parts:
        if watcher:
            _watchers[part] = watcher
        else:
            _watchers.pop(part, None)


def _start_scheduler(core: Any) -> str | None:
    worker = getattr(core.model_executor, "driver_worker", None)
    neighbour = None if worker is None else _followers.get(worker)
    if why := _attach(_SCHEDULER):
        if neighbour:
            neighbour.close()
        return why
    scheduler, manager = weakref.ref(core.scheduler), core.scheduler.kv_cache_manager
    parts = weakref.WeakSet([core.scheduler, manager, manager.coordinator, manager.block_pool])
    parts.update(manager.coordinator.single_type_managers)

    def begin(source: EventSource) -> None:
        _watch(parts, Journal(line, scheduler(), neighbour.deliver if neighbour else None))

    # It is never marked as having served: what went unrecorded is for the workers to say.
    line = _lines[core.scheduler] = CollectorClient(_INFO, begin, functools.partial(_watch, parts, None))
    weakref.finalize(core.scheduler, line.close)
    line.turn()
    return None


def _reserve(wrapper: Any) -> None:
    """vLLM counts what is taken between here and its profile run."""
    device_buffers(torch.device(wrapper.worker.device or "cpu"))


def _start_worker(wrapper: Any) -> str | None:
    runner = wrapper.worker.model_runner
    kind = next((owner for owner in _RUNNERS if _is_a(runner, owner)), None)
    if kind is None or allow_list.path_of(type(runner)) not in allow_list.RUNNERS:
        return f"vLLM runs with {type(runner).__name__}, which is not modelled"
    if why := _attach(_WORKER) or _attach(kind):
        return why
    view = _RUNNERS[kind][0](runner)
    if mode := view.unmodelled():
        return f"vLLM runs with {mode}, which is not modelled"
    watch = functools.partial(_watch, weakref.WeakSet([wrapper.worker, runner]))
    _followers.update(dict.fromkeys([wrapper, runner], Follower(view, _INFO, watch)))
    return None


def _is_a(runner: Any, owner: str) -> bool:
    """Without importing the runner that is not in use."""
    module, _, name = owner.partition(":")
    return isinstance(runner, getattr(sys.modules.get(f"{_VLLM.package}.{module}"), name, ()))
