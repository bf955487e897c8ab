"""Where to watch SGLang. A process has at most one scheduler."""

import functools
import weakref
from types import ModuleType
from typing import Any

import torch
from sglang.version import __version__

from kvforensics.engines.sglang import graphs, ranks, support
from kvforensics.engines.sglang.session import Session
from kvforensics.probe import hooks
from kvforensics.probe.device.buffers import device_buffers
from kvforensics.probe.hook_points import EngineRelease, hook_point
from kvforensics.probe.hooks import Hook
from kvforensics.probe.ranks import Rank
from kvforensics.probe.transport.client import CollectorClient, report_unrecorded
from kvforensics.probe.transport.source import EventSource, describe_error

_SGLANG = EngineRelease("SGLang", __version__, "0.5.19, 0.5.22 or 1.0.1", "sglang.srt")
_SCHEDULER, _COMMON = "managers.scheduler:Scheduler", "mem_cache.common:"
_QUEUE = "disaggregation.decode:DecodeTransferQueue"
_WEIGHTS = "managers.scheduler_components.weight_updater:SchedulerWeightUpdaterManager"
_GRAPHS = "model_executor.runner.decode_cuda_graph_runner:DecodeCudaGraphRunner"
_POOLS, _TIERS = "mem_cache.memory_pool", "mem_cache.l2_transfer:L2TransferEngine"
_CONNECTIONS = "disaggregation.common.conn:CommonKV"
_SEND_METADATA = Hook("", "send_metadata", ("kv_indices", "aux_index", "state_indices"), Session.send_metadata)


def _watch_receiver(receiver: Any, *_: Any, **__: Any) -> None:
    """Each transfer backend has its own `send_metadata`, and only the one in use can be imported."""
    _attach_receiver(receiver.__class__)


@functools.cache
def _attach_receiver(owner: Any) -> None:
    if hooks.changed_hooks({"": owner}, [_SEND_METADATA], more_allowed=True):
        raise TypeError("send_metadata has changed")
    hooks.attach(owner, _SEND_METADATA, lambda _: _session)


_POINTS = [
    hook_point(_SCHEDULER, "process_input_requests", Session.process_input_requests),
    hook_point(_SCHEDULER, "on_idle", Session.on_idle),
    hook_point(_SCHEDULER, "_add_request_to_queue", Session.add_request_to_queue, "req"),
    hook_point(_SCHEDULER, "run_batch", Session.run_batch, "batch"),
    hook_point("managers.scheduler:Req", "set_finish_with_abort", Session.set_finish_with_abort),
    hook_point("model_executor.model_runner:ModelRunner", "forward", Session.forward, "forward_batch"),
    hook_point("mem_cache.allocation:", "alloc_for_extend", Session.alloc_for_extend),
    hook_point("mem_cache.allocation:", "alloc_for_decode", Session.alloc_for_decode),
    hook_point(
        "mem_cache.allocation:", "alloc_for_spec_decode", Session.alloc_for_spec_decode, "req_to_token_pool", "reqs"
    ),
    hook_point(_GRAPHS, "execute", Session.execute_graph, "forward_batch"),
    hook_point("model_executor.runner.eager_runner:EagerRunner", "load_batch", Session.load_batch),
    hook_point(
        "model_executor.runner.prefill_cuda_graph_runner:PrefillCudaGraphRunner", "load_batch", Session.load_batch
    ),
    hook_point("speculative.eagle_utils:", "eagle_sample", Session.eagle_sample),
    *(
        hook_point(f"{_POOLS}:{kind}TokenToKVPool", "move_kv_cache", Session.move_kv_cache, "tgt_loc", "src_loc")
        for kind in ("MHA", "MLA", "DSA")
    ),
    hook_point(f"{_POOLS}:MambaPool", "clear_slots", Session.clear_states, "indices"),
    hook_point(f"{_POOLS}:MambaPool", "copy_from", Session.copy_states, "src_indices", "dst_indices"),
    hook_point("mem_cache.pool_host.base:HostKVCache", "alloc", Session.alloc_on_host),
    hook_point("managers.cache_controller:HiCacheController", "load", Session.load),
    hook_point("mem_cache.hybrid_cache.hybrid_cache_controller:HybridCacheController", "load", Session.load),
    hook_point(_TIERS, "submit_device_to_host", Session.submit_to_host, "transfers"),
    hook_point(_TIERS, "submit_host_to_device", Session.submit_to_device, "transfers"),
    hook_point(_COMMON, "checkpoint_kv_cache maybe_cache_unfinished_req", Session.cache_unfinished),
    hook_point(_COMMON, "release_kv_cache", Session.release_kv_cache),
    hook_point(_COMMON, "backup_kv_cache retraction_backup", Session.back_up),
    hook_point(_COMMON, "restore_kv_cache retraction_restore", Session.restore),
    hook_point(
        f"{_CONNECTIONS}Sender", "_prepare_send_indices", Session.prepare_send_indices, "kv_indices", "state_indices"
    ),
    hook_point(
        "disaggregation.decode:DecodePreallocQueue",
        "_pre_alloc",
        Session.pre_alloc,
        "req",
        "prefix_indices",
        "prefix_len",
    ),
    hook_point(_QUEUE, "_commit_transfer_to_req", Session.commit_transfer, "decode_req"),
    hook_point(_QUEUE, "_defer_release", Session.defer_release, "decode_req"),
    hook_point(_QUEUE, "_do_release", Session.release_drained, "decode_req"),
    hook_point(_WEIGHTS, "release_memory_occupation", Session.release_memory, "recv_req"),
    *(
        hook_point(_WEIGHTS, f"update_weights_from_{origin}", Session.update_weights, "recv_req")
        for origin in ("disk", "tensor", "distributed", "ipc")
    ),
]
_RECEIVER = hook_point(f"{_CONNECTIONS}Receiver", "init", None)
_SIZING = hook_point("model_executor.model_runner:ModelRunner", "alloc_memory_pool", None)
_session: Session | None = None
_line: CollectorClient | None = None
# Kept on standby too: a transfer names only its room, and may belong to a request that came before the session.
_by_room: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def refusal(scheduler: ModuleType) -> str | None:
    return _SGLANG.refusal([*_POINTS, _RECEIVER, _SIZING])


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
            report_unrecorded("sglang", f"this set-up of SGLang {__version__} is unknown ({describe_error(error)})")
        return run_event_loop(self, *args, **kwargs)

    scheduler.Scheduler.__init__, scheduler.Scheduler.run_event_loop = watched_start, watched_event_loop


@functools.cache
def _attach_all() -> str | None:
    """Returns why the engine cannot be recorded, if it cannot."""
    try:
        if why := _SGLANG.refusal([*_POINTS, _RECEIVER, _SIZING]):
            return why
        graphs.watch_captures(_SGLANG.find(_GRAPHS))
        _SGLANG.attach(_POINTS, lambda _: _session)
        hooks.attach_always(_SGLANG.find(_SCHEDULER), "process_input_requests", _turn)
        hooks.attach_always(_SGLANG.find(_SCHEDULER), "_add_request_to_queue", _note_request)
        hooks.attach_always(_SGLANG.find(_RECEIVER[0].owner), "init", _watch_receiver)
        hooks.attach_always(_SGLANG.find(_SIZING[0].owner), _SIZING[0].method, _reserve)
    except Exception as error:
        return f"SGLang {__version__} could not be hooked ({describe_error(error)})"
    return None


def _reserve(runner: Any, *_: Any, **__: Any) -> None:
    device_buffers(torch.device(runner.device), staging=True)


def _start(scheduler: Any) -> None:
    global _line
    if why := _attach_all():
        report_unrecorded("sglang", why)
    elif mode := support.unmodelled(scheduler):
        report_unrecorded("sglang", f"SGLang runs with {mode}, which is not modelled")
    else:
        rank = ranks.of(scheduler)
        info = {"engine": "sglang", "version": __version__, "torch": torch.__version__, **rank.info()}
        info["port"] = scheduler.server_args.port  # by which the HTTP server's labels find this scheduler
        _line = CollectorClient(info, functools.partial(_begin, scheduler, rank), _end)
        _line.turn()


def _begin(scheduler: Any, rank: Rank, source: EventSource) -> None:
    global _session
    _session = Session(source, scheduler, rank, _by_room)


def _end() -> None:
    global _session
    _session = None


def _turn(*_: Any, **__: Any) -> None:
    if _line:
        _line.turn()


def _note_request(scheduler: Any, req: Any, *_: Any, **__: Any) -> None:
    if _line:
        _line.served = True
    if req.bootstrap_room is not None:
        _by_room[req.bootstrap_room] = req
