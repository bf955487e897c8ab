"""The functions of SGLang that are hooked. A process has at most one scheduler."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from sglang.version import __version__

from kvforensics.engines.common import source_info, try_start, wrap
from kvforensics.engines.sglang import backends, layout, sent_inputs, stores, support
from kvforensics.engines.sglang.session import Session
from kvforensics.errors import describe_error
from kvforensics.events.gap_reasons import GapReason
from kvforensics.events.settings import Settings
from kvforensics.probe import hooks
from kvforensics.probe.device.buffers import device_buffers
from kvforensics.probe.hook_points import HookedRelease, hook_point
from kvforensics.probe.hooks import Hook
from kvforensics.probe.ranks import Rank
from kvforensics.probe.transport.client import CollectorClient
from kvforensics.probe.transport.source import EventSource

if TYPE_CHECKING:
    from kvforensics.engines.sglang.guard.scheduler import SchedulerGuard

_SGLANG = HookedRelease("SGLang", __version__, "0.5.19, 0.5.22 or 1.0.1", "sglang.srt")

_SCHEDULER = "managers.scheduler:Scheduler"
_WEIGHT_UPDATER = "managers.scheduler_components.weight_updater:SchedulerWeightUpdaterManager"
_MODEL_RUNNER = "model_executor.model_runner:ModelRunner"
_DECODE_GRAPH_RUNNER = "model_executor.runner.decode_cuda_graph_runner:DecodeCudaGraphRunner"
_PREFILL_GRAPH_RUNNER = "model_executor.runner.prefill_cuda_graph_runner:PrefillCudaGraphRunner"
_ASSISTANT_GRAPH_RUNNER = "speculative.frozen_kv_mtp_cuda_graph_runner:FrozenKVMTPCudaGraphRunner"
_ALLOCATION = "mem_cache.allocation:"
_COMMON = "mem_cache.common:"
_MEMORY_POOL = "mem_cache.memory_pool"
_EMBEDDING_CACHE = "mem_cache.multimodal_cache:MultiModalStaticCache"
_L2_TRANSFER = "mem_cache.l2_transfer:L2TransferEngine"
_PREALLOC_QUEUE = "disaggregation.decode:DecodePreallocQueue"
_TRANSFER_QUEUE = "disaggregation.decode:DecodeTransferQueue"
_SENDER = "disaggregation.common.conn:CommonKVSender"
_RECEIVER = "disaggregation.common.conn:CommonKVReceiver"

_POINTS = [
    hook_point(_SCHEDULER, "process_input_requests", Session.process_input_requests),
    hook_point(_SCHEDULER, "on_idle", Session.on_idle),
    hook_point(_SCHEDULER, "_add_request_to_queue", Session.add_request_to_queue, "req"),
    hook_point(_SCHEDULER, "run_batch", Session.run_batch, "batch"),
    hook_point("managers.scheduler:Req", "set_finish_with_abort", Session.set_finish_with_abort),
    hook_point(_MODEL_RUNNER, "forward", Session.forward, "forward_batch"),
    hook_point(_EMBEDDING_CACHE, "get_single", Session.get_embedding, "mm_hash"),
    hook_point(_EMBEDDING_CACHE, "get", Session.get_embeddings, "mm_hashes"),
    hook_point(_EMBEDDING_CACHE, "set", Session.set_embedding, "mm_hash"),
    hook_point(_EMBEDDING_CACHE, "clear", Session.clear_embeddings),
    hook_point(_ALLOCATION, "alloc_for_extend", Session.alloc_for_extend),
    hook_point(_ALLOCATION, "alloc_for_decode", Session.alloc_for_decode),
    hook_point(_ALLOCATION, "alloc_for_spec_decode", Session.alloc_for_spec_decode, "req_to_token_pool", "reqs"),
    hook_point(_DECODE_GRAPH_RUNNER, "execute", Session.execute_graph, "forward_batch"),
    hook_point(_ASSISTANT_GRAPH_RUNNER, "execute", Session.execute_assistant_graph),
    hook_point("model_executor.runner.eager_runner:EagerRunner", "load_batch", Session.load_batch),
    hook_point(_PREFILL_GRAPH_RUNNER, "load_batch", Session.load_batch),
    hook_point("speculative.eagle_utils:", "eagle_sample", Session.eagle_sample),
    *(
        hook_point(f"{_MEMORY_POOL}:{kind}TokenToKVPool", "move_kv_cache", Session.move_kv_cache, "tgt_loc", "src_loc")
        for kind in ("MHA", "MLA", "DSA")
    ),
    hook_point(
        "mem_cache.deepseek_v4_memory_pool:DeepSeekV4TokenToKVPool",
        "clear_unaccepted_c128_draft_states",
        Session.clear_c128_drafts,
        *("req_pool_indices", "seq_lens", "accept_lens", "num_draft_tokens"),
    ),
    hook_point(f"{_MEMORY_POOL}:MambaPool", "clear_slots", Session.clear_mamba_slots, "indices"),
    hook_point(f"{_MEMORY_POOL}:MambaPool", "copy_from", Session.copy_mamba_slots, "src_indices", "dst_indices"),
    hook_point(
        "layers.attention.hybrid_linear_attn_backend:",
        "scatter_mamba_states_after_mtp_verify",
        Session.commit_mamba_states,
        *("state_indices_tensor", "last_correct_step_indices", "mamba_track_indices", "mamba_steps_to_track"),
    ),
    hook_point("mem_cache.pool_host.base:HostKVCache", "alloc", Session.alloc_on_host),
    hook_point("managers.cache_controller:HiCacheController", "load", Session.load_from_host),
    hook_point("mem_cache.hybrid_cache.hybrid_cache_controller:HybridCacheController", "load", Session.load_from_host),
    hook_point(_L2_TRANSFER, "submit_device_to_host", Session.submit_device_to_host, "transfers"),
    hook_point(_L2_TRANSFER, "submit_host_to_device", Session.submit_host_to_device, "transfers"),
    hook_point(_COMMON, "checkpoint_kv_cache maybe_cache_unfinished_req", Session.cache_unfinished_req),
    hook_point(_COMMON, "release_kv_cache", Session.release_kv_cache),
    hook_point(_COMMON, "backup_kv_cache retraction_backup", Session.backup_kv_cache),
    hook_point(_COMMON, "restore_kv_cache retraction_restore", Session.restore_kv_cache),
    hook_point(_SENDER, "_prepare_send_indices", Session.prepare_send_indices, "kv_indices", "state_indices"),
    hook_point(_PREALLOC_QUEUE, "_pre_alloc", Session.pre_alloc, "req", "prefix_indices", "prefix_len"),
    hook_point(
        _PREALLOC_QUEUE, "_pre_alloc", Session.promise_prefix, "req", "prefix_indices", "prefix_len", "total_prefix_len"
    ),
    hook_point(_TRANSFER_QUEUE, "_commit_hicache_local_restore_to_req", Session.commit_local_restore, "decode_req"),
    hook_point(_TRANSFER_QUEUE, "_commit_transfer_to_req", Session.commit_transfer_to_req, "decode_req"),
    hook_point(_TRANSFER_QUEUE, "_defer_release", Session.defer_release, "decode_req"),
    hook_point(_TRANSFER_QUEUE, "_do_release", Session.do_release, "decode_req"),
    hook_point(_WEIGHT_UPDATER, "release_memory_occupation", Session.release_memory_occupation, "recv_req"),
    *(
        hook_point(_WEIGHT_UPDATER, f"update_weights_from_{origin}", Session.update_weights, "recv_req")
        for origin in ("disk", "tensor", "distributed", "ipc")
    ),
    # These two are hooked on standby too, by `_attach_hooks`.
    hook_point(_RECEIVER, "init", None),
    hook_point(_MODEL_RUNNER, "alloc_memory_pool", None),
]
_ALLOC = Hook("", "alloc", (), Session.alloc_slots)
_SEND_METADATA = Hook("", "send_metadata", ("kv_indices", "aux_index", "state_indices"), Session.send_metadata)

_session: Session | None = None
_client: CollectorClient | None = None
_guard: "SchedulerGuard | None" = None
# Kept on standby too: a transfer names only its bootstrap room, and its request may be older than the session.
_reqs_by_room: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def refusal(scheduler: ModuleType) -> str | None:
    """Why this release cannot be hooked, if it cannot."""
    return _SGLANG.refusal(_POINTS)


def install(scheduler: ModuleType) -> None:
    """Many processes import this module. Nothing more happens until one of them builds a scheduler."""
    with contextlib.suppress(ImportError, AttributeError):  # images are then unverified
        sent_inputs.install()
    wrap(scheduler.Scheduler, "run_event_loop", _run_event_loop)
    wrap(scheduler.Scheduler, "__init__", _init_scheduler)


def _init_scheduler(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    # Before the scheduler is built: it keeps bound methods, which a later hook would miss.
    _attach_hooks()
    original(*args, **kwargs)


def _run_event_loop(original: Callable[..., Any], scheduler: Any, /, *args: Any, **kwargs: Any) -> Any:
    try_start(_SGLANG, _start_client, scheduler)
    result = original(scheduler, *args, **kwargs)
    if _guard:
        _guard.close()
    return result


@functools.cache
def _attach_hooks() -> str | None:
    """Returns why the engine cannot be recorded, if it cannot."""
    try:
        if why := _SGLANG.refusal(_POINTS):
            return why
        for graph_runner in (_DECODE_GRAPH_RUNNER, _ASSISTANT_GRAPH_RUNNER):
            wrap(_SGLANG.find(graph_runner), "capture_one_shape", backends.capture_one_shape)
        _SGLANG.attach(_POINTS, lambda _: _session)
        hooks.attach_always(_SGLANG.find(_SCHEDULER), "process_input_requests", _poll_collector)
        hooks.attach_always(_SGLANG.find(_SCHEDULER), "_add_request_to_queue", _note_request)
        hooks.attach_always(
            _SGLANG.find(_RECEIVER), "init", lambda receiver, *_, **__: _hook_receiver(receiver.__class__)
        )
        hooks.attach_always(_SGLANG.find(_MODEL_RUNNER), "alloc_memory_pool", _allocate_buffers)
        if _guard_settings():
            from kvforensics.engines.sglang.guard import hooks as guard_hooks

            guard_hooks.attach(_SGLANG)
    except Exception as error:
        return GapReason.HOOKS_NOT_ATTACHED.message(engine="SGLang", version=__version__, error=describe_error(error))
    return None


def _guard_settings() -> Settings | None:
    settings = Settings.from_environment()
    return settings if settings and settings.guard else None


@functools.cache
def _hook_receiver(receiver_class: Any) -> None:
    """Each transfer backend has its own `send_metadata`, and only the one in use can be imported."""
    if hooks.changed_hooks({"": receiver_class}, [_SEND_METADATA], more_allowed=True):
        raise TypeError("send_metadata has changed")
    hooks.attach(receiver_class, _SEND_METADATA, lambda _: _session)


def _allocate_buffers(runner: Any, *_: Any, **__: Any) -> None:
    """Before SGLang sizes its KV pool from the memory that is free."""
    device_buffers(torch.device(runner.device), staging=True)


def _start_client(scheduler: Any) -> str | None:
    global _client, _guard
    if why := _attach_hooks():
        return why
    if mode := support.unmodelled_mode(scheduler):
        return GapReason.MODE_UNMODELLED.message(engine="SGLang", mode=mode)
    if stores.has_external_cache(scheduler):
        hooks.attach(type(scheduler.token_to_kv_pool_allocator), _ALLOC, lambda _: _session)
    rank = layout.rank_of(scheduler)
    info = source_info("sglang", __version__) | rank.info()
    info["port"] = scheduler.server_args.port  # by which the HTTP server's labels find this scheduler
    if settings := _guard_settings():
        from kvforensics.engines.sglang.guard import hooks as guard_hooks

        _guard = guard_hooks.start(scheduler, rank, settings)
    _client = CollectorClient(info, functools.partial(_start_session, scheduler, rank), _end_session)
    _client.poll()
    return None


def _start_session(scheduler: Any, rank: Rank, source: EventSource) -> None:
    global _session
    _session = Session(source, scheduler, rank, _reqs_by_room)
    if _guard:
        _guard.start_recording(source)


def _end_session() -> None:
    global _session
    _session = None
    if _guard:
        _guard.end_recording()


def _poll_collector(*_: Any, **__: Any) -> None:
    if _client:
        _client.poll()


def _note_request(scheduler: Any, req: Any, *_: Any, **__: Any) -> None:
    if _client:
        _client.served = True
    if req.bootstrap_room is not None:
        _reqs_by_room[req.bootstrap_room] = req
