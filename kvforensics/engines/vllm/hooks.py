"""The methods of vLLM that are hooked. Its scheduler and its workers may share a process, or run on several hosts."""

import functools
import sys
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from vllm.version import __version__

from kvforensics.engines.common import source_info, try_start, wrap
from kvforensics.engines.vllm import allow_list, layout, request_labels
from kvforensics.engines.vllm.attributes import EngineAttribute
from kvforensics.engines.vllm.follower import JournalFollower
from kvforensics.engines.vllm.journal import JOURNAL_ATTRIBUTE, Journal
from kvforensics.engines.vllm.runners import LegacyRunnerView, RunnerView
from kvforensics.engines.vllm.session import WorkerSession
from kvforensics.engines.vllm.table_growth import only_appends
from kvforensics.events.gap_reasons import GapReason
from kvforensics.events.settings import Settings
from kvforensics.probe.device.buffers import device_buffers
from kvforensics.probe.hook_points import HookedRelease, hook_point
from kvforensics.probe.hooks import Hook, attach_always
from kvforensics.probe.transport.client import CollectorClient
from kvforensics.probe.transport.source import EventSource

_VLLM = HookedRelease("vLLM", __version__, "0.29.0, 0.35.0 or 0.36.0", "vllm.v1")
_INFO = source_info("vllm", __version__)

_SCHEDULER = "core.sched.scheduler:Scheduler"
_MANAGER = "core.kv_cache_manager:KVCacheManager"
_BLOCK_POOL = "core.block_pool:BlockPool"
_WRAPPER = "worker.worker_base:WorkerWrapperBase"
_WORKER = "worker.gpu_worker:Worker"
_RUNNER = "worker.gpu.model_runner:GPUModelRunner"
_MODEL_STATE = "worker.gpu.model_states.default:DefaultModelState"
_LEGACY_RUNNER = "worker.gpu_model_runner:GPUModelRunner"

_SCHEDULER_POINTS = [
    hook_point(_SCHEDULER, "add_request", Journal.add_request, "request"),
    hook_point(_SCHEDULER, "schedule", Journal.schedule),
    hook_point(_SCHEDULER, "_free_request", Journal.free_request, "request"),
    hook_point(_SCHEDULER, "_update_from_kv_xfer_finished", Journal.kv_xfer_finished, "kv_connector_output"),
    hook_point(_MANAGER, "allocate_slots", None, "request"),  # the hooks on the BlockPool find it on the stack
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
    hook_point(_BLOCK_POOL, "touch", Journal.touch, "blocks"),
    hook_point(_BLOCK_POOL, "free_blocks", Journal.free_blocks, "ordered_blocks"),
    hook_point(_BLOCK_POOL, "reset_prefix_cache", Journal.reset_prefix_cache),
]
_ALLOCATION_POINTS = [hook_point(_BLOCK_POOL, "get_new_blocks", Journal.get_new_blocks, "num_blocks")]
_WORKER_POINTS = [
    hook_point(_WRAPPER, "execute_model", None, "scheduler_output"),
    hook_point(_WORKER, "sleep", WorkerSession.sleep),
    hook_point(_WORKER, "reload_weights", WorkerSession.update_weights),
    hook_point(_WORKER, "finish_weight_update", WorkerSession.update_weights),
    hook_point(_WORKER, "shutdown", WorkerSession.shutdown),
]
_OPTIONAL_WORKER_POINTS = [  # not in every release
    hook_point(_WORKER, "discard", WorkerSession.discard, "tags"),
    hook_point(_WORKER, "set_kv_cache_reclaimable", WorkerSession.set_kv_cache_reclaimable, "reclaimable"),
]
_SAMPLING_POINTS = [hook_point(_RUNNER, "postprocess_sampled", WorkerSession.postprocess_sampled, "idx_mapping")]
_RUNNER_POINTS = {
    _RUNNER: [
        hook_point(
            _RUNNER,
            "execute_model",
            WorkerSession.execute_model_or_dummy,
            *("scheduler_output", "intermediate_tensors", "dummy_run"),
        ),
        hook_point(_RUNNER, "update_requests", WorkerSession.update_requests, "scheduler_output"),
        hook_point(_RUNNER, "prepare_attn", WorkerSession.prepare_attn, "input_batch"),
        hook_point(_RUNNER, "prepare_dummy_attn", WorkerSession.prepare_attn, "input_batch"),
    ],
    _LEGACY_RUNNER: [
        hook_point(_LEGACY_RUNNER, "execute_model", WorkerSession.execute_model, "scheduler_output"),
        hook_point(_LEGACY_RUNNER, "_dummy_run", WorkerSession.dummy_run),
        hook_point(_LEGACY_RUNNER, "_update_states", WorkerSession.update_requests, "scheduler_output"),
        hook_point(_LEGACY_RUNNER, "_get_slot_mappings", WorkerSession.get_slot_mappings),
        hook_point(_LEGACY_RUNNER, "_build_attention_metadata", WorkerSession.build_attention_metadata),
    ],
}
_MICROBATCH_POINTS = [
    hook_point(
        _MODEL_STATE,
        "prepare_attn",
        WorkerSession.prepare_microbatch,
        *("input_batch", "cudagraph_mode", "block_tables", "slot_mappings"),
    )
]

_recorders = EngineAttribute[Journal | WorkerSession]("recorder")  # of each hooked object; None on standby
_clients = EngineAttribute[CollectorClient]("client")  # of a scheduler
_followers = EngineAttribute[JournalFollower]("follower")  # of a worker's wrapper, and of its runner


def refusal(scheduler: ModuleType) -> str | None:
    """Why this release cannot be hooked, if it cannot."""
    return _VLLM.refusal(_SCHEDULER_POINTS + _ALLOCATION_POINTS + _WORKER_POINTS + _RUNNER_POINTS[_RUNNER])


def install(module: ModuleType) -> None:
    """Many processes import these modules. Nothing more happens until one of them builds an engine or a cache."""
    if module.__name__ == "vllm.v1.engine.core":
        _start_after(module.EngineCore, "__init__", _start_scheduler)
        wrap(module.EngineCore, "preprocess_add_request", request_labels.preprocess_add_request)
    else:
        _followers.declare(module.WorkerWrapperBase)
        _start_after(module.WorkerWrapperBase, "init_device", _allocate_buffers)
        _start_after(module.WorkerWrapperBase, "initialize_from_config", _start_worker)


def _start_after(owner: Any, method: str, start: Callable[[Any], str | None]) -> None:
    def wrapper(original: Callable[..., Any], instance: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(instance, *args, **kwargs)
        try_start(_VLLM, start, instance)
        return result

    wrap(owner, method, wrapper)


def _attach(points: list[list[Hook]]) -> None:
    _recorders.declare(*(_VLLM.find(hook.owner) for [hook] in points))
    _VLLM.attach(points, _recorders.get)


# The scheduler


@functools.cache
def _hook_scheduler() -> str | None:
    if why := _VLLM.refusal(_SCHEDULER_POINTS + _ALLOCATION_POINTS):
        return why
    _attach(_SCHEDULER_POINTS)
    scheduler_class = _VLLM.find(_SCHEDULER)
    _clients.declare(scheduler_class)
    attach_always(scheduler_class, "add_request", _poll_collector)
    attach_always(scheduler_class, "schedule", _poll_collector)
    attach_always(scheduler_class, "schedule", _mark_output, after=True)
    return None


@functools.cache
def _hook_allocations() -> None:
    _attach(_ALLOCATION_POINTS)


def _poll_collector(scheduler: Any, *_: Any, **__: Any) -> None:
    if client := _clients.get(scheduler):
        client.poll()


def _mark_output(scheduler_output: Any) -> None:
    """So that a worker can tell a scheduler on standby from one outside `capture`."""
    vars(scheduler_output).setdefault(JOURNAL_ATTRIBUTE, None)


def _start_scheduler(core: Any) -> str | None:
    worker = getattr(core.model_executor, "driver_worker", None)
    local_follower = _followers.get(worker) if _is_instance(worker, _WRAPPER) else None
    if why := _hook_scheduler():
        if local_follower:
            local_follower.close()
        return why
    scheduler_ref = weakref.ref(core.scheduler)
    manager = core.scheduler.kv_cache_manager
    hooked = weakref.WeakSet([core.scheduler, manager, manager.coordinator, manager.block_pool])
    hooked.update(manager.coordinator.single_type_managers)
    if not only_appends(manager.coordinator.single_type_managers):
        _hook_allocations()

    def start_journal(source: EventSource) -> None:
        _recorders.set(hooked, Journal(client, scheduler_ref(), local_follower.deliver if local_follower else None))

    # Unlike a worker's client, this one never sets `served`: only the workers report gaps for unrecorded steps.
    client = CollectorClient(_INFO, start_journal, functools.partial(_recorders.set, hooked, None))
    _clients.set([core.scheduler], client)
    weakref.finalize(core.scheduler, client.close)
    client.poll()
    if settings := _guard_settings():
        from kvforensics.engines.vllm.guard import start

        start.guard_core(core, settings, _VLLM)
    return None


def _guard_settings() -> Settings | None:
    """Without `--guard`, none of its modules is imported."""
    settings = Settings.from_environment()
    return settings if settings and settings.guard else None


# A worker


@functools.cache
def _hook_worker() -> str | None:
    if why := _VLLM.refusal(_WORKER_POINTS):
        return why
    _attach(_WORKER_POINTS + _OPTIONAL_WORKER_POINTS)
    return None


@functools.cache
def _hook_runner(runner_path: str) -> str | None:
    if why := _VLLM.refusal(_RUNNER_POINTS[runner_path]):
        return why
    _attach(_RUNNER_POINTS[runner_path])
    _followers.declare(_VLLM.find(runner_path))
    attach_always(_VLLM.find(runner_path), "execute_model", _before_step)
    return None


@functools.cache
def _hook_sampling() -> str | None:
    if why := _VLLM.refusal(_SAMPLING_POINTS):
        return why
    _attach(_SAMPLING_POINTS)
    return None


@functools.cache
def _hook_microbatches() -> str | None:
    if why := _VLLM.refusal(_MICROBATCH_POINTS):
        return why
    _attach(_MICROBATCH_POINTS)
    return None


def _require_journal(wrapper: Any, scheduler_output: Any, *_: Any, **__: Any) -> None:
    """Only in the first step: a scheduler that marks one output marks them all."""
    vars(wrapper).pop("execute_model", None)
    if follower := _followers.get(wrapper):
        follower.require_journal(scheduler_output)


def _before_step(runner: Any, scheduler_output: Any, *_: Any, **__: Any) -> None:
    if follower := _followers.get(runner):
        follower.before_step(scheduler_output)


def _allocate_buffers(wrapper: Any) -> None:
    """Before vLLM's memory profiling, so that it sizes the KV cache around them."""
    device_buffers(torch.device(wrapper.worker.device or "cpu"))


def _start_worker(wrapper: Any) -> str | None:
    runner = wrapper.worker.model_runner
    runner_path = next((path for path in _RUNNER_POINTS if _is_instance(runner, path)), None)
    if runner_path is None or allow_list.path_of(type(runner)) not in allow_list.RUNNERS:
        return GapReason.MODE_UNMODELLED.message(engine="vLLM", mode=type(runner).__name__)
    if why := _hook_worker() or _hook_runner(runner_path):
        return why
    view = RunnerView(runner) if runner_path == _RUNNER else LegacyRunnerView(runner)
    if mode := view.unmodelled_mode(__version__):
        return GapReason.MODE_UNMODELLED.message(engine="vLLM", mode=mode)
    has_state = any(group.kind == layout.STATE for group in layout.cache_groups(runner))
    if has_state and layout.saves_draft_states(view.config) and (why := _hook_sampling()):
        return why
    hooked = weakref.WeakSet([wrapper.worker, runner])
    if view.reads_microbatches:
        if why := _hook_microbatches():
            return why
        hooked.add(runner.model_state)
    route_hooks = functools.partial(_recorders.set, hooked)
    _followers.set([wrapper, runner], JournalFollower(view, _INFO, route_hooks))
    attach_always(wrapper, "execute_model", functools.partial(_require_journal, wrapper))
    if settings := _guard_settings():
        from kvforensics.engines.vllm.guard import start

        start.announce_worker(wrapper, settings)
    return None


def _is_instance(instance: Any, class_path: str) -> bool:
    """Does not import a class that is not in use."""
    module, _, name = class_path.partition(":")
    return isinstance(instance, getattr(sys.modules.get(f"{_VLLM.package}.{module}"), name, ()))
