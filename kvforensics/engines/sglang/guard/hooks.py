"""The functions of SGLang's scheduler that the guard wraps. Unlike the recorder's hooks, these change what it does."""

import time
from collections.abc import Callable
from typing import Any

from kvforensics.engines.common import cannot_guard, wrap
from kvforensics.engines.decode_check import check_decode
from kvforensics.engines.sglang import layout
from kvforensics.engines.sglang.guard import beyond_device
from kvforensics.engines.sglang.guard.orders import Orders
from kvforensics.engines.sglang.guard.outputs import HeldOutputs
from kvforensics.engines.sglang.guard.scheduler import SchedulerGuard
from kvforensics.events.settings import Settings
from kvforensics.probe.guard.errors import surviving_errors
from kvforensics.probe.hook_points import HookedRelease, hook_point
from kvforensics.probe.ranks import Rank

_SCHEDULER = "managers.scheduler:Scheduler"
_RECEIVER = "managers.scheduler_components.request_receiver:SchedulerRequestReceiver"
_STREAMER = "managers.scheduler_components.output_streamer:SchedulerOutputStreamer"
_SENDER = "managers.scheduler_components.output_sender:SenderWrapper"
_BATCH_OUTPUTS = ("BatchTokenIDOutput", "BatchEmbeddingOutput")
_NAP_SECONDS = 0.0005

_guard: SchedulerGuard | None = None
_why_unhooked: str | None = None
_streamed: dict[str, Any] = {}  # by id, the requests whose batch output is being built


def attach(release: HookedRelease) -> None:
    """Before the scheduler is built, and after the recorder's hooks, so that a fence follows its step's events."""
    global _why_unhooked
    wrappers: list[tuple[str, str, Callable[..., Any], tuple[str, ...]]] = [
        (_SCHEDULER, "process_input_requests", _process_input_requests, ("recv_reqs",)),
        (_SCHEDULER, "_add_request_to_queue", _add_request_to_queue, ("req",)),
        (_SCHEDULER, "run_batch", _run_batch, ()),
        (_SCHEDULER, "process_batch_result", _process_batch_result, ("batch",)),
        (_SCHEDULER, "maybe_sleep_on_idle", _maybe_sleep_on_idle, ()),
        (_RECEIVER, "_pull_raw_reqs", _pull_raw_reqs, ()),
        (_RECEIVER, "_split_work_and_control_reqs", _split_work_and_control_reqs, ("recv_reqs",)),
        (_STREAMER, "stream_output", _stream_output, ("reqs",)),
        (_SENDER, "send_output", _send_output, ("output", "recv_obj")),
    ]
    _why_unhooked = release.refusal([hook_point(owner, name, None, *names) for owner, name, _, names in wrappers])
    if not _why_unhooked:
        for owner, name, wrapper, _ in wrappers:
            wrap(release.find(owner), name, wrapper)


def start(scheduler: Any, rank: Rank, settings: Settings) -> SchedulerGuard | None:
    """None if this scheduler cannot be guarded."""
    global _guard
    if _why_unhooked:
        cannot_guard(_why_unhooked)
        return None
    if getattr(scheduler, "rust_server", None) is not None:
        cannot_guard("SGLang's Rust server takes output by a path that cannot be held; unset SGLANG_RUST_SERVER")
        return None
    if scheduler.disaggregation_mode.value == "decode":
        check_decode(settings)
    ranks = rank.stages * rank.context_ranks * rank.tensor_ranks
    local_ranks = _ranks_on_this_host(scheduler, rank)
    if local_ranks < ranks:
        cannot_guard(
            "this replica has ranks on other hosts, whose reads are not waited for; keep a replica on one host"
        )
    guard_id = f"{rank.server} {scheduler.nccl_port}"  # offline engines all have the same HTTP port
    socket = scheduler.ipc_channels.send_to_detokenizer.socket
    outputs = None if socket is None else HeldOutputs(settings, guard_id, local_ranks, socket)
    _guard = SchedulerGuard(scheduler, rank, guard_id, outputs)
    if _guard.tainted:
        wrap(type(scheduler.tree_cache), "match_prefix", _match_prefix)
    beyond_device.attach(_guard, rank, settings)
    return _guard


def _ranks_on_this_host(scheduler: Any, rank: Rank) -> int:
    """Of this replica. SGLang fills one node after another, stage by stage."""
    parallel = layout.parallel_state(scheduler)
    per_node = max(1, parallel.pp_size * parallel.tp_size // scheduler.server_args.nnodes)
    width = rank.context_ranks * rank.tensor_ranks
    first = parallel.tp_rank // width * width
    node = (rank.stage * parallel.tp_size + parallel.tp_rank) // per_node
    places = [stage * parallel.tp_size + first + offset for stage in range(rank.stages) for offset in range(width)]
    return sum(place // per_node == node for place in places)


# Orders


def _pull_raw_reqs(original: Callable[..., Any], receiver: Any, /) -> Any:
    received = original(receiver)
    if _guard and _guard.outputs and (orders := _guard.take_orders()):
        return [orders, *received]
    return received


def _split_work_and_control_reqs(original: Callable[..., Any], receiver: Any, /, recv_reqs: list[Any]) -> Any:
    """With data-parallel attention, only work goes to the ranks of this replica."""
    work, control = original(receiver, [each for each in recv_reqs if not isinstance(each, Orders)])
    return [*(each for each in recv_reqs if isinstance(each, Orders)), *work], control


def _process_input_requests(original: Callable[..., Any], scheduler: Any, /, recv_reqs: list[Any]) -> Any:
    """The caller's list keeps the orders, as it goes on to the next pipeline stage."""
    if _guard is None:
        return original(scheduler, recv_reqs)
    _guard.obey([each for each in recv_reqs if isinstance(each, Orders)])
    return original(scheduler, [each for each in recv_reqs if not isinstance(each, Orders)])


def _add_request_to_queue(original: Callable[..., Any], scheduler: Any, /, req: Any, *args: Any, **kwargs: Any) -> Any:
    if _guard:
        _guard.add_request(req)
    return original(scheduler, req, *args, **kwargs)


def _match_prefix(original: Callable[..., Any], cache: Any, /, params: Any) -> Any:
    req = params.req
    # A request that holds KV is caching it, and one in a streaming session has its last turn's row.
    if _guard and _guard.tainted and not _guard.tainted.is_empty and req is not None and not req.kv.holds_kv:
        with surviving_errors("look into the prefix cache"):
            while not (req.session and req.session.streaming) and _guard.tainted.would_meet(params.key):
                _guard.miss_prefix_cache(req)
                params.key.extra_key = req.extra_key
    return original(cache, params)


# Fences


def _run_batch(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    if _guard:
        _guard.after_step()
    return result


def _process_batch_result(
    original: Callable[..., Any], scheduler: Any, /, batch: Any, *args: Any, **kwargs: Any
) -> Any:
    if _guard is None:
        return original(scheduler, batch, *args, **kwargs)
    _guard.before_result(batch)
    result = original(scheduler, batch, *args, **kwargs)
    _guard.after_result()
    return result


def _maybe_sleep_on_idle(original: Callable[..., Any], scheduler: Any, /) -> Any:
    if _guard and _guard.outputs and _guard.must_stay_awake:
        return time.sleep(_NAP_SECONDS)  # which also gives the guard's thread the GIL
    return original(scheduler)


# Output


def _stream_output(original: Callable[..., Any], streamer: Any, /, reqs: list[Any], *args: Any, **kwargs: Any) -> None:
    """A batch output names its requests only by id, and a retry may run beside its aborted first attempt."""
    global _streamed
    if _guard is None or _guard.outputs is None:
        original(streamer, reqs, *args, **kwargs)
        return
    try:
        _streamed = {req.rid: req for req in reqs}
        if len(_streamed) == len(reqs):
            original(streamer, reqs, *args, **kwargs)
            return
        for req in reqs:
            _streamed = {req.rid: req}
            original(streamer, [req], *args, **kwargs)
    finally:
        _streamed = {}


def _send_output(original: Callable[..., Any], sender: Any, /, output: Any, recv_obj: Any = None) -> None:
    if _guard is None or _guard.outputs is None:
        original(sender, output, recv_obj)
        return
    kind = type(output).__name__
    if kind in _BATCH_OUTPUTS and output.rids:
        _guard.hold_batch(output, [_streamed.get(rid) or _guard.reqs[rid] for rid in output.rids])
    elif kind == "AbortReq" and hasattr(recv_obj, "output_ids"):  # else it refuses a request that never had a `Req`
        _guard.hold_abort(output, recv_obj)
    elif kind != "DetokenizeReleaseReq":  # the abort that follows it passes the detokenizer, and does its job
        with _guard.outputs.socket_lock:
            original(sender, output, recv_obj)
