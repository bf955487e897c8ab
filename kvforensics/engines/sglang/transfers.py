"""KV on its way from a prefill server to a decode server, or to a retracted request's backup and back."""

import secrets
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from kvforensics.engines.common import cdiv
from kvforensics.engines.sglang.layout import DevicePools, rank_of
from kvforensics.engines.sglang.requests import token_ids
from kvforensics.events.runs import Array, count, expand, to_runs
from kvforensics.probe.cache.pool import KVPool
from kvforensics.probe.device.buffers import upload
from kvforensics.probe.probe import Probe


@dataclass
class _Reservation:
    info: dict[str, Any]
    pool: KVPool
    runs: Array
    positions: range


class TransferRecorder:
    """SWA pages and Mamba state, which SGLang sends with the last chunk, are recorded as transfers of their own."""

    def __init__(self, probe: Probe, pools: DevicePools, scheduler: Any) -> None:
        self._probe = probe
        self._pool = pools.full
        self._swa = pools.swa
        self._mamba = pools.mamba
        self._req_to_token = pools.req_to_token
        self._shard = scheduler if isinstance(scheduler, str) else rank_of(scheduler).shard
        self._state_pools = {name: own.pool for name, own in (("swa", pools.swa), ("mamba", pools.mamba)) if own}
        self._submit = probe.source.d2h_queue.submit
        self._local_id = secrets.token_hex(8)  # names transfers that must match nothing in another process
        self._reservations: dict[int, list[_Reservation]] = {}  # by request
        self.backed_up: weakref.WeakSet[Any] = weakref.WeakSet()

    def _state_runs(self, kv_mgr: Any, state_indices: Any) -> Iterator[tuple[str, KVPool, Array]]:
        """For each state type, the suffix of its transfer's name, its pool and its slots."""
        for state_type, pages in zip(kv_mgr.kv_args.state_types, state_indices or (), strict=False):
            if state_type.value in self._state_pools and pages is not None:
                pool = self._state_pools[state_type.value]
                yield f" {state_type.value}", pool, pool.page_runs(np.ravel(pages).tolist())

    def send(
        self,
        number: int,
        sender: Any,
        pages: Array,
        first_page: int,
        is_last: bool,
        state_indices: Any,
        req: Any = None,
    ) -> None:
        receivers = list(getattr(sender.kv_mgr, "transfer_infos", {}).get(sender.bootstrap_room, {}).values())
        reserved_pages = max((len(getattr(receiver, "dst_kv_indices", ())) for receiver in receivers), default=0)
        transfer = f"{sender.bootstrap_room} {self._shard}"
        page_size = self._pool.page
        runs = self._pool.page_runs(np.asarray(pages).tolist())
        self._probe.send(
            number, transfer, self._pool, runs, first_page * page_size, reserved_pages * page_size, is_last
        )
        for suffix, pool, runs in self._state_runs(sender.kv_mgr, state_indices):
            self._probe.send(number, transfer + suffix, pool, runs)

    def _receive_info(self, receiver: Any) -> dict[str, Any]:
        """Names the prefill rank whose fingerprints this one's must match. MLA's latents are whole on every rank."""
        prefill_tp_size = receiver.prefill_info.attn_tp_size
        kv_mgr = receiver.kv_mgr
        several_senders = receiver.required_prefill_response_num != 1 or len(receiver.target_pp_ranks) != 1
        shard = self._local_id if several_senders else f"{receiver.target_tp_rank}/{prefill_tp_size}"
        info: dict[str, Any] = {"transfer": f"{receiver.bootstrap_room} {shard}"}
        if prefill_tp_size < kv_mgr.attn_tp_size:
            info |= {"receivers": kv_mgr.attn_tp_size // prefill_tp_size, "sliced": not kv_mgr.is_mla_backend}
        return info

    def reserve(self, number: int, req: Any, receiver: Any, pages: Array, state_indices: Any, row: int = 0) -> None:
        """The receiver is telling the sender where to write. Each list of pages ends with the request's last."""
        info = self._receive_info(receiver)
        seq_len = req.kv.kv_allocated_len
        full = "", self._pool, self._pool.page_runs(np.asarray(pages).tolist())
        for suffix, pool, runs in (full, *self._state_runs(receiver.kv_mgr, state_indices)):
            transfer = info["transfer"] + suffix
            first = cdiv(seq_len, pool.page) * pool.page - count(runs)
            reservation = _Reservation(info | {"transfer": transfer}, pool, runs, range(first, seq_len))
            self._reservations.setdefault(number, []).append(reservation)
            self._probe.reserve_receive_slots(number, transfer, pool, runs)

    def receive(self, number: int, req: Any) -> None:
        for reservation in self._reservations.pop(number, ()):
            slots = upload(expand(reservation.runs), self._req_to_token.device)
            self._record_receipt(number, req, reservation.pool, slots, reservation.positions, reservation.info)
            self._probe.release_receive_slots(reservation.pool, reservation.runs)

    def _record_receipt(
        self, number: int, req: Any, pool: KVPool, slots: Tensor, positions: range, info: dict[str, Any]
    ) -> None:
        if pool is self._pool:
            self._probe.add_tokens(number, token_ids([req], 0, 0, positions.stop))
        self._probe.receive(number, pool, slots, positions, **info)
        if self._mamba and pool is self._mamba.pool:
            self._submit([slots], self._mamba.mark_overwritten)

    def abandon(self, number: int) -> None:
        for reservation in self._reservations.pop(number, ()):
            self._probe.abandon_transfer(reservation.info["transfer"])
            self._probe.release_receive_slots(reservation.pool, reservation.runs)

    def _backup_slots(self, number: int, req: Any) -> Iterator[tuple[str, KVPool, Tensor, range]]:
        """In each pool, what a retracted request needs to go on."""
        seq_len = req.seqlen - 1
        transfer = f"{self._local_id} {number}"
        slots = self._req_to_token[req.kv.req_pool_idx, :seq_len].long()
        yield transfer, self._pool, slots, range(seq_len)
        if self._swa:
            first = self._swa.first_page(seq_len) * self._pool.page
            yield f"{transfer} swa", self._swa.pool, self._swa.translate(slots[first:]), range(first, seq_len)
        if self._mamba:
            slot = req.kv.mamba_pool_idx.long().reshape(1)
            yield f"{transfer} mamba", self._mamba.pool, slot, range(seq_len - 1, seq_len)

    def back_up(self, number: int, req: Any) -> None:
        def on_host(transfer: str, pool: KVPool, slots: Array) -> None:
            self._probe.send(number, transfer, pool, to_runs(slots))

        self.backed_up.add(req)
        for transfer, pool, slots, _ in self._backup_slots(number, req):
            self._submit([slots], partial(on_host, transfer, pool))

    def restore(self, number: int, req: Any) -> None:
        if req in self.backed_up and number not in self._reservations:
            for transfer, pool, slots, positions in self._backup_slots(number, req):
                self._record_receipt(number, req, pool, slots, positions, {"transfer": transfer})
            if self._swa:  # the engine may also restore pages that the window has passed
                page_starts = self._req_to_token[req.kv.req_pool_idx, :: self._pool.page]
                self._swa.mark_unknown(page_starts[: self._swa.first_page(req.seqlen - 1)])
        self.backed_up.discard(req)
