"""In the workers: after a stop on prefill, the decode request that waits for its KV fails, and both sides go on."""

import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group

from kvforensics.engines.common import wrap
from kvforensics.engines.vllm.connectors import is_nixl, parts_of
from kvforensics.engines.vllm.unheld import MOONCAKE_TRANSFERS

STOPPED_ATTRIBUTE = "_kvforensics_stopped"  # on NIXL's metadata: like its `push_finished_blocks`
# NIXL's pushes have no message for a failure. A decode server without the guard ignores this one, as a stale heartbeat.
_FAILURE_NOTICE = b"HB:kvforensics-stopped "
_ANSWER_SECONDS = 1.0  # for Mooncake to refuse a waiting decode, which it would never answer once the entry has expired


def is_mooncake_transfer(connector: Any) -> bool:
    """Only of whole requests. Layer by layer, KV leaves during the forward pass."""
    kind = type(connector)
    is_mooncake = kind.__module__.startswith("vllm.") and kind.__name__ in MOONCAKE_TRANSFERS
    return is_mooncake and not getattr(connector, "_layerwise", False)


def no_blocks(block_ids: Any) -> list[list[int]]:
    """An empty list for each group. With no groups, a connector would take the prefill for unfinished."""
    return [[] for _ in block_ids]


def attach() -> None:
    for connector in parts_of(get_kv_transfer_group()) if has_kv_transfer_group() else ():
        if is_mooncake_transfer(connector):
            _MooncakeFailures(connector.connector_worker)
        elif is_nixl(connector) and type(connector).__name__ == "NixlPushConnector":
            _PushFailures(connector.connector_worker)


class _MooncakeFailures:
    """Mooncake keeps the blocks of a failed transfer until it expires, after eight minutes."""

    def __init__(self, worker: Any) -> None:
        self._worker = worker
        wrap(worker, "record_send_reqs", self._record_send_reqs)

    async def _record_send_reqs(self, original: Callable[[Any], Awaitable[None]], metadata: Any) -> None:
        await original(metadata)
        for transfer_id, block_ids in metadata.reqs_to_send.values():
            if block_ids and not any(block_ids) and (send := self._worker.reqs_need_send.get(transfer_id)):
                send.expire_time = time.perf_counter() + _ANSWER_SECONDS


class _PushFailures:
    """A stopped push is paired with decode's registration like any other. Then a notice goes in place of the KV."""

    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self._failed: deque[str] = deque()  # on decode: request ids, from the thread that takes NIXL's notifications
        wrap(worker, "start_load_kv", self._start_load_kv)
        wrap(worker, "_xfer_blocks_for_req", self._xfer_blocks_for_req)
        wrap(worker._pending_completion_notifs, "put", self._put_notification)
        wrap(worker, "_get_new_notifs", self._get_new_notifs)

    # Prefill

    def _start_load_kv(self, original: Callable[[Any], None], metadata: Any) -> None:
        for request_id, push in getattr(metadata, STOPPED_ATTRIBUTE, {}).items():
            has_transfer_id = isinstance(push[-1], str)  # from 0.36.0 on
            empty = (no_blocks(push[0]), push[-1]) if has_transfer_id else no_blocks(push)
            metadata.push_finished_blocks[request_id] = empty
        original(metadata)

    def _xfer_blocks_for_req(self, original: Callable[..., None], req_id: str, meta: Any) -> None:
        if any(meta.local_block_ids):
            original(req_id=req_id, meta=meta)
            return
        worker = self._worker
        with worker._handshake_lock:
            agents = list(worker._remote_agents[meta.remote.engine_id].values())
        for agent in agents:
            worker.nixl_wrapper.send_notif(agent, notif_msg=_FAILURE_NOTICE + meta.remote.request_id.encode())
        with worker._sending_transfers_lock:
            if req_id in worker._reqs_to_send:  # else its lease has run out, and its blocks are free
                worker._sending_transfers.setdefault(req_id, [])  # with no write in flight, it counts as sent

    # Decode

    def _put_notification(self, original: Callable[[bytes], None], notification: bytes) -> None:
        if notification.startswith(_FAILURE_NOTICE):
            self._failed.append(notification.removeprefix(_FAILURE_NOTICE).decode(errors="replace"))
        else:
            original(notification)

    def _get_new_notifs(self, original: Callable[[], set[str]]) -> set[str]:
        worker = self._worker
        failed = {self._failed.popleft() for _ in range(len(self._failed))}  # each of prefill's ranks sends a notice
        for request_id in failed & worker._recving_metadata.keys():
            if hasattr(worker, "_recv_failures"):
                worker._failed_recv_reqs.put(request_id)
            elif not worker._is_hma_required:  # 0.29.0 would serve a hybrid model's request from the unfilled blocks
                worker._handle_failed_transfer(request_id, None)
        return original()
