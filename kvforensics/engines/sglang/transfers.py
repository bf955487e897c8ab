"""KV on its way from a prefill server to a decode server, or to a retracted request's backup and back."""

import secrets
import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from kvforensics.engines.common import cdiv
from kvforensics.engines.sglang.first_token import FirstTokenRecorder
from kvforensics.engines.sglang.layout import DevicePools, rank_of
from kvforensics.engines.sglang.requests import token_ids
from kvforensics.events.runs import Array, count, expand, to_runs
from kvforensics.probe import tp_mapping
from kvforensics.probe.cache.pool import KVPool
from kvforensics.probe.device.buffers import upload
from kvforensics.probe.probe import Probe


class _Reservation(NamedTuple):
    transfers: list[str]  # one for each sending rank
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
        self._rank = rank_of(scheduler)
        self._model_heads = 1
        self._first_token: FirstTokenRecorder | None = None
        if self._rank.role != "kv":
            model = scheduler.model_config
            self._model_heads = 1 if model.attention_arch.name == "MLA" else model.get_total_num_kv_heads()
            if probe.source.settings.tensors != "none":  # only its fingerprint shows which token arrived
                num_rows = len(scheduler.disagg_metadata_buffers.output_ids)
                self._first_token = FirstTokenRecorder(probe, self._rank.pool_name("token"), num_rows)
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
        self, number: int, sender: Any, pages: Array, first_page: int, is_last: bool, state_indices: Any, req: Any
    ) -> None:
        room = sender.bootstrap_room
        receivers = list(getattr(sender.kv_mgr, "transfer_infos", {}).get(room, {}).values())
        reserved_pages = max((len(getattr(receiver, "dst_kv_indices", ())) for receiver in receivers), default=0)

        def send_from(
            pool: KVPool, suffix: str, runs: Array, at: int = 0, reserved: int = 0, last: bool = True
        ) -> None:
            if shards := tp_mapping.split_shards(self._rank, pool, len(receivers)):
                transfers = [f"{room} {shard}{suffix}" for shard in shards]
                self._probe.head_transfers.send(number, transfers, pool, runs, at, reserved, last)
            else:
                self._probe.send(number, f"{room} {self._rank.shard}{suffix}", pool, runs, at, reserved, last)

        page_size = self._pool.page
        runs = self._pool.page_runs(np.asarray(pages).tolist())
        send_from(self._pool, "", runs, first_page * page_size, reserved_pages * page_size, is_last)
        for suffix, pool, runs in self._state_runs(sender.kv_mgr, state_indices):
            send_from(pool, suffix, runs)
        if self._first_token and is_last and req.output_ids:
            self._first_token.send(number, req, f"{room} {self._rank.shard} token")

    def _senders(self, receiver: Any, pool: KVPool, suffix: str, model_heads: int) -> tuple[list[str], dict[str, Any]]:
        """The names of the transfers that fill this rank's share of a pool, and what else its receipt must say."""
        room = receiver.bootstrap_room
        prefill = receiver.prefill_info
        is_split_by_heads_only = (
            receiver.target_tp_rank is not None
            and len(receiver.target_pp_ranks) == 1
            and len(receiver.target_cp_ranks) == 1
        )
        if not is_split_by_heads_only:
            return [f"{room} {self._local_id}{suffix}"], {}
        senders = tp_mapping.senders_of(self._rank, pool, prefill.attn_tp_size, model_heads)
        return [f"{room} {shard}{suffix}" for shard in senders.shards], senders.info

    def reserve(self, number: int, req: Any, receiver: Any, pages: Array, state_indices: Any, row: int) -> None:
        """The receiver is telling the sender where to write. Each list of pages ends with the request's last."""
        seq_len = req.kv.kv_allocated_len
        full = "", self._pool, self._pool.page_runs(np.asarray(pages).tolist())
        for suffix, pool, runs in (full, *self._state_runs(receiver.kv_mgr, state_indices)):
            transfers, info = self._senders(receiver, pool, suffix, self._model_heads)
            first = cdiv(seq_len, pool.page) * pool.page - count(runs)
            reservation = _Reservation(transfers, info, pool, runs, range(first, seq_len))
            self._reservations.setdefault(number, []).append(reservation)
            for transfer in transfers:
                self._probe.reserve_receive_slots(number, transfer, pool, runs)
        # A request that is prefilled again, after a retraction, has its first token already.
        if self._first_token and not req.output_ids:
            # Every prefill rank has the token, as if it were a single head.
            [transfer], info = self._senders(receiver, self._first_token.pool, " token", model_heads=1)
            self._first_token.reserve(number, row, {"transfer": transfer, **info})

    def receive(self, number: int, req: Any) -> None:
        for reservation in self._reservations.pop(number, ()):
            transfers, info, pool, runs, positions = reservation
            slots = upload(expand(runs), self._req_to_token.device)
            self._record_receipt(number, req, transfers, pool, slots, positions, **info)
            for _ in transfers:
                self._probe.release_receive_slots(pool, runs)
        if self._first_token:
            self._first_token.receive(number, req)

    def _record_receipt(
        self, number: int, req: Any, transfers: list[str], pool: KVPool, slots: Tensor, positions: range, **info: Any
    ) -> None:
        if pool is self._pool:
            self._probe.add_tokens(number, token_ids([req], 0, 0, positions.stop))
        self._probe.head_transfers.receive(number, transfers, pool, slots, positions, **info)
        if self._mamba and pool is self._mamba.pool:
            self._submit([slots], self._mamba.mark_overwritten)

    def abandon(self, number: int) -> None:
        for reservation in self._reservations.pop(number, ()):
            for transfer in reservation.transfers:
                self._probe.abandon_transfer(transfer)
                self._probe.release_receive_slots(reservation.pool, reservation.runs)
        if self._first_token:
            self._first_token.abandon(number)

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
                self._record_receipt(number, req, [transfer], pool, slots, positions)
            if self._swa:  # the engine may also restore pages that the window has passed
                page_starts = self._req_to_token[req.kv.req_pool_idx, :: self._pool.page]
                self._swa.mark_unknown(page_starts[: self._swa.first_page(req.seqlen - 1)])
        self.backed_up.discard(req)
