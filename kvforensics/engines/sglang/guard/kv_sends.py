"""A prefill server's KV and first token are its output, so each chunk goes to decode only once its fence has passed."""

from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from sglang.srt.disaggregation.base import KVPoll
from sglang.srt.disaggregation.common.conn import CommonKVSender

from kvforensics.engines.common import wrap
from kvforensics.engines.sglang.guard.orders import AbortOrder
from kvforensics.engines.sglang.guard.scheduler import SchedulerGuard
from kvforensics.probe.guard.output_guard import ERROR_MESSAGE, Output
from kvforensics.probe.guard.requests import GuardedRequest


@dataclass(frozen=True)
class SendOrder:
    """For the chunks of this request that were held up to this fence."""

    rid: str
    held_at: int
    is_stopped: bool


class _Chunk(NamedTuple):
    held_at: int  # the current fence, which is the same on all ranks
    awaited_fence: int
    req: Any
    send: Callable[[], None]


class HeldSends:
    """Each rank puts off the scheduler's own call, which reads the request's pages when it is made.

    Pages that were read earlier might have been freed by then, as the radix cache swaps duplicates for its own.
    """

    def __init__(self, guard: SchedulerGuard) -> None:
        self._guard = guard
        self._chunks: dict[str, deque[_Chunk]] = {}  # by request id
        wrap(guard.scheduler, "send_kv" if hasattr(guard.scheduler, "send_kv") else "send_kv_chunk", self._hold)
        guard.handlers[SendOrder].append(self._send)
        guard.handlers[AbortOrder].append(self._abort)

    def _hold(self, original: Callable[..., None], /, req: Any, end_idx: int | None = None, **options: Any) -> None:
        if not isinstance(req.disagg_kv_sender, CommonKVSender):  # a warm-up or health check, which sends nothing
            original(req, end_idx=end_idx, **options)
            return
        guard = self._guard
        if end_idx is None:  # by the time it is sent, the next chunk may have been scheduled
            computed = req.extend_end if hasattr(req, "extend_end") else req.extend_range.end
            end_idx = min(computed, len(req.origin_input_ids))
        chunks = self._chunks.setdefault(req.rid, deque())
        # A cached prefix is sent ahead of the step that reads it, and so waits for that step.
        fence = max(guard.result_fence or guard.next_fence(), chunks[-1].awaited_fence if chunks else 0)
        chunks.append(_Chunk(guard.fence, fence, req, partial(original, req, end_idx=end_idx, **options)))
        if guard.outputs:
            request = guard.outputs.request_of(req, guard.fence)
            release = partial(self._release, req.rid, guard.fence)
            has_new_token = bool(req.output_ids) and not request.address.has_sent_first_token
            request.address.has_sent_first_token |= has_new_token
            guard.outputs.guard.hold(Output(fence, [request], [int(has_new_token)], (), release))

    def _release(self, rid: str, held_at: int, stopped: Collection[GuardedRequest]) -> None:
        self._guard.broadcast(SendOrder(rid, held_at, bool(stopped)))

    def _send(self, order: SendOrder) -> None:
        chunks = self._chunks.get(order.rid)
        while chunks and chunks[0].held_at <= order.held_at:
            chunk = chunks.popleft()
            if not chunks:
                del self._chunks[order.rid]
            if order.is_stopped:
                _fail_transfer(chunk.req)
            elif chunk.req.kv.holds_kv and _is_open(chunk.req.disagg_kv_sender):
                chunk.send()

    def _abort(self, order: AbortOrder) -> None:
        if (req := self._guard.reqs.get(order.rid)) is not None:
            _fail_transfer(req)


def _is_open(sender: Any) -> bool:
    return isinstance(sender, CommonKVSender) and sender.conclude_state != KVPoll.Failed


def _fail_transfer(req: Any) -> None:
    """Before 1.0, an abort does not tell the decode server, which would wait for the KV until its timeout."""
    sender = req.disagg_kv_sender
    if not req.kv.holds_kv or not _is_open(sender):
        return
    manager = sender.kv_mgr
    room = sender.bootstrap_room
    if hasattr(manager, "conclude_failure"):
        manager.conclude_failure(bootstrap_room=room, failure_reason=ERROR_MESSAGE)
    elif hasattr(manager, "_notify_decode_for_room"):  # 0.5.19's Mori
        manager._notify_decode_for_room(room, KVPoll.Failed, ERROR_MESSAGE)
    elif hasattr(manager, "sync_status_to_decode_endpoint"):  # 0.5.19's Mooncake. Its NIXL has no such message
        for peer in list(manager.transfer_infos.get(room, {}).values()):
            if not peer.is_dummy:
                rank = manager._prefill_unique_rank()
                manager.sync_status_to_decode_endpoint(peer.endpoint, peer.dst_port, room, KVPoll.Failed, rank)
    sender.abort()
