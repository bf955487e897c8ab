"""Where to watch SGLang. A process has at most one scheduler."""

import functools
import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from sglang.version import __version__

from kvforensics.engines.sglang import graphs, layout, ranks
from kvforensics.engines.sglang.session import Session
from kvforensics.probe import hooks
from kvforensics.probe.hooks import Hook, Watch
from kvforensics.probe.source import connect, describe, report_unrecorded

TESTED_VERSIONS = "0.5.19, 0.5.22 or 1.0.1"
_SCHEDULER, _COMMON = "managers.scheduler:Scheduler", "mem_cache.common:"
_QUEUE = "disaggregation.decode:DecodeTransferQueue"
_WEIGHTS = "managers.scheduler_components.weight_updater:SchedulerWeightUpdaterManager"
_GRAPHS = "model_executor.runner.decode_cuda_graph_runner:DecodeCudaGraphRunner"
_POOLS, _TIERS = "mem_cache.memory_pool", "mem_cache.l2_transfer:L2TransferEngine"
_CONNECTIONS = "disaggregation.common.conn:CommonKV"
_SEND_METADATA = Hook("", "send_metadata", ("kv_indices", "aux_index", "state_indices"), Session.send_metadata)


def _watch_receiver(session: Session, receiver: Any) -> Watch:
    """Each transfer backend has its own `send_metadata`, and only the one in use can be imported."""
    _attach_receiver(receiver.__class__)
    yield


@functools.cache
def _attach_receiver(owner: Any) -> None:
    if hooks.moved({"": owner}, [_SEND_METADATA], more_allowed=True):
        raise TypeError("send_metadata has changed")
    hooks.attach(owner, _SEND_METADATA, lambda _: _session)


def _hooks(owner: str, names: str, watch: Callable[..., Watch], *parameters: str) -> list[Hook]:
    """One hook point, under each name that it has had."""
    return [Hook(owner, name, parameters, watch) for name in names.split()]


_POINTS = [
    _hooks(_SCHEDULER, "process_input_requests", Session.process_input_requests),
    _hooks(_SCHEDULER, "on_idle", Session.on_idle),
    _hooks(_SCHEDULER, "_add_request_to_queue", Session.add_request_to_queue, "req"),
    _hooks(_SCHEDULER, "run_batch", Session.run_batch, "batch"),
    _hooks("managers.scheduler:Req", "set_finish_with_abort", Session.set_finish_with_abort),
    _hooks("model_executor.model_runner:ModelRunner", "forward", Session.forward, "forward_batch"),
    _hooks("mem_cache.allocation:", "alloc_for_extend", Session.alloc_for_extend),
    _hooks("mem_cache.allocation:", "alloc_for_decode", Session.alloc_for_decode),
    _hooks(
        "mem_cache.allocation:", "alloc_for_spec_decode", Session.alloc_for_spec_decode, "req_to_token_pool", "reqs"
    ),
    _hooks(_GRAPHS, "execute", Session.execute_graph),
    _hooks("speculative.eagle_utils:", "eagle_sample", Session.eagle_sample),
    *(
        _hooks(f"{_POOLS}:{kind}TokenToKVPool", "move_kv_cache", Session.move_kv_cache, "tgt_loc", "src_loc")
        for kind in ("MHA", "MLA", "DSA")
    ),
    _hooks(f"{_POOLS}:MambaPool", "clear_slots", Session.clear_states, "indices"),
    _hooks(f"{_POOLS}:MambaPool", "copy_from", Session.copy_states, "src_indices", "dst_indices"),
    _hooks("mem_cache.pool_host.base:HostKVCache", "alloc", Session.alloc_on_host),
    _hooks("managers.cache_controller:HiCacheController", "load", Session.load),
    _hooks("mem_cache.hybrid_cache.hybrid_cache_controller:HybridCacheController", "load", Session.load),
    _hooks(_TIERS, "submit_device_to_host", Session.submit_to_host, "transfers"),
    _hooks(_TIERS, "submit_host_to_device", Session.submit_to_device, "transfers"),
    _hooks(_COMMON, "checkpoint_kv_cache maybe_cache_unfinished_req", Session.cache_unfinished),
    _hooks(_COMMON, "release_kv_cache", Session.release_kv_cache),
    _hooks(_COMMON, "backup_kv_cache retraction_backup", Session.back_up),
    _hooks(_COMMON, "restore_kv_cache retraction_restore", Session.restore),
    _hooks(
        f"{_CONNECTIONS}Sender", "_prepare_send_indices", Session.prepare_send_indices, "kv_indices", "state_indices"
    ),
    _hooks(f"{_CONNECTIONS}Receiver", "init", _watch_receiver),
    _hooks(
        "disaggregation.decode:DecodePreallocQueue",
        "_pre_alloc",
        Session.pre_alloc,
        "req",
        "prefix_indices",
        "prefix_len",
    ),
    _hooks(_QUEUE, "_commit_transfer_to_req", Session.commit_transfer, "decode_req"),
    _hooks(_QUEUE, "_defer_release", Session.defer_release, "decode_req"),
    _hooks(_QUEUE, "_do_release", Session.release_drained, "decode_req"),
    _hooks(_WEIGHTS, "release_memory_occupation", Session.release_memory, "recv_req"),
    *(
        _hooks(_WEIGHTS, f"update_weights_from_{origin}", Session.update_weights, "recv_req")
        for origin in ("disk", "tensor", "distributed", "ipc")
    ),
]
_session: Session | None = None


def _find(owner: str) -> Any:
    module, _, name = owner.partition(":")
    try:
        home = importlib.import_module(f"sglang.srt.{module}")
    except ImportError:
        return None
    return getattr(home, name, None) if name else home


def _resolve() -> list[Hook] | str:
    """The hooks for this release, or why there are none."""
    chosen = []
    for candidates in _POINTS:
        owners = {candidates[0].owner: _find(candidates[0].owner)}
        fitting = [hook for hook in candidates if not hooks.moved(owners, [hook], more_allowed=True)]
        if not fitting:
            return (
                f"SGLang {__version__} is not supported, as {candidates[0].method} has changed; use {TESTED_VERSIONS}"
            )
        chosen.append(fitting[0])
    return chosen


def refusal(scheduler: ModuleType) -> str | None:
    return why if isinstance(why := _resolve(), str) else None


def install(scheduler: ModuleType) -> None:
    """Many processes import this module. Nothing more happens until one of them builds a scheduler."""
    run_event_loop, start = scheduler.Scheduler.run_event_loop, scheduler.Scheduler.__init__

    @functools.wraps(start)
    def watched_start(self: Any, *args: Any, **kwargs: Any) -> None:
        # Before the scheduler is built: it keeps bound methods, which a later hook would miss.
        _attach_all()
        start(self, *args, **kwargs)

    @functools.wraps(run_event_loop)
    def watched_event_loop(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            _start(self)
        except Exception as error:
            report_unrecorded("sglang", f"this set-up of SGLang {__version__} is unknown ({describe(error)})")
        return run_event_loop(self, *args, **kwargs)

    scheduler.Scheduler.__init__, scheduler.Scheduler.run_event_loop = watched_start, watched_event_loop


@functools.cache
def _attach_all() -> str | None:
    """Returns why the engine cannot be recorded, if it cannot."""
    try:
        if isinstance(chosen := _resolve(), str):
            return chosen
        graphs.watch_captures(_find(_GRAPHS))
        for hook in chosen:
            _attach(hook)
    except Exception as error:
        return f"SGLang {__version__} could not be hooked ({describe(error)})"
    return None


def _start(scheduler: Any) -> None:
    global _session
    if why := _attach_all():
        report_unrecorded("sglang", why)
    elif mode := layout.unmodelled(scheduler):
        report_unrecorded("sglang", f"SGLang runs with {mode}, which is not modelled")
    else:
        rank = ranks.of(scheduler)
        if source := connect({"engine": "sglang", "version": __version__, "torch": torch.__version__, **rank.info()}):
            _session = Session(source, scheduler, rank)


def _attach(hook: Hook) -> None:
    owner = _find(hook.owner)
    original = getattr(owner, hook.method)
    hooks.attach(owner, hook, lambda _: _session)
    if isinstance(owner, ModuleType):
        # Other modules have imported it by name.
        for name, module in list(sys.modules.items()):
            if name.startswith("sglang.") and getattr(module, "__dict__", {}).get(hook.method) is original:
                setattr(module, hook.method, getattr(owner, hook.method))
