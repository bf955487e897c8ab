"""KV on its way from a prefill server to a decode server, or to a retracted request's backup and back."""

import secrets
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from kvforensics.engines.sglang.requests import tokens_of
from kvforensics.engines.sglang.window import Window
from kvforensics.events.runs import Array, count, expand, to_runs
from kvforensics.probe.cache.pool import KVPool
from kvforensics.probe.device.buffers import upload
from kvforensics.probe.probe import Probe
from kvforensics.probe.step.recurrent_state import RecurrentStateRecorder


@dataclass
class _Reservation:
    info: dict[str, Any]
    pool: KVPool
    runs: Array
    positions: range


class Transfers:
    """A window's tail and a recurrent state travel as transfers of their own, with the last piece."""

    def __init__(
        self,
        probe: Probe,
        pool: KVPool,
        table: Tensor,
        window: Window | None,
        state: RecurrentStateRecorder | None,
        rank: str,
    ) -> None:
        self._probe, self._pool, self._table, self._rank = probe, pool, table, rank
        self._window, self._state = window, state
        self._extras = ({"swa": window.pool} if window else {}) | ({"mamba": state.pool} if state else {})
        self._submit, self._ours = probe.source.d2h_queue.submit, secrets.token_hex(8)
        self._open: dict[int, list[_Reservation]] = {}
        self.backed_up: weakref.WeakSet[Any] = weakref.WeakSet()

    def _extra_pages(self, manager: Any, indices: Any) -> Iterator[tuple[str, KVPool, Array]]:
        for kind, pages in zip(manager.kv_args.state_types, indices or (), strict=False):
            if kind.value in self._extras and pages is not None:
                pool = self._extras[kind.value]
                yield f" {kind.value}", pool, pool.page_runs(np.ravel(pages).tolist())

    def send(self, number: int, sender: Any, pages: Array, first_page: int, last: bool, extras: Any) -> None:
        receivers = list(getattr(sender.kv_mgr, "transfer_infos", {}).get(sender.bootstrap_room, {}).values())
        reserved = max((len(getattr(each, "dst_kv_indices", ())) for each in receivers), default=0)
        transfer, page = f"{sender.bootstrap_room} {self._rank}", self._pool.page
        runs = self._pool.page_runs(np.asarray(pages).tolist())
        self._probe.send(number, transfer, self._pool, runs, first_page * page, reserved * page, last)
        for suffix, pool, runs in self._extra_pages(sender.kv_mgr, extras):
            self._probe.send(number, transfer + suffix, pool, runs)

    def _sender(self, receiver: Any) -> dict[str, Any]:
        """The prefill rank whose record vouches for what this one receives. Latents are whole on every rank."""
        prefill, manager = receiver.prefill_info, receiver.kv_mgr
        several = receiver.required_prefill_response_num != 1 or len(receiver.target_pp_ranks) != 1
        rank = self._ours if several else f"{receiver.target_tp_rank}/{prefill.attn_tp_size}"
        info: dict[str, Any] = {"transfer": f"{receiver.bootstrap_room} {rank}"}
        if prefill.attn_tp_size < manager.attn_tp_size:
            info |= {"receivers": manager.attn_tp_size // prefill.attn_tp_size, "sliced": not manager.is_mla_backend}
        return info

    def reserve(self, number: int, request: Any, receiver: Any, pages: Array, extras: Any) -> None:
        """The receiver is telling the sender where to write. Each list of pages ends with the request's last."""
        info, length = self._sender(receiver), request.kv.kv_allocated_len
        parts = [("", self._pool, self._pool.page_runs(np.asarray(pages).tolist()))]
        for suffix, pool, runs in parts + list(self._extra_pages(receiver.kv_mgr, extras)):
            first = -(-length // pool.page) * pool.page - count(runs)
            reservation = _Reservation(info | {"transfer": info["transfer"] + suffix}, pool, runs, range(first, length))
            self._open.setdefault(number, []).append(reservation)
            self._probe.reserve(number, reservation.info["transfer"], pool, runs)

    def receive(self, number: int, request: Any) -> None:
        for each in self._open.pop(number, ()):
            slots = upload(expand(each.runs), self._table.device)
            self._received(number, request, each.pool, slots, each.positions, each.info)
            self._probe.release_receive_slots(each.pool, each.runs)

    def _received(
        self, number: int, request: Any, pool: KVPool, slots: Tensor, positions: range, info: dict[str, Any]
    ) -> None:
        if pool is self._pool:
            self._probe.tokens(number, tokens_of(request)[: positions.stop])
        self._probe.receive(number, pool, slots, positions, **info)
        if self._state and pool is self._state.pool:
            self._submit([slots], self._state.filled)

    def abandon(self, number: int) -> None:
        for each in self._open.pop(number, ()):
            self._probe.abandon(each.info["transfer"])
            self._probe.release_receive_slots(each.pool, each.runs)

    def _held(self, number: int, request: Any) -> Iterator[tuple[str, KVPool, Tensor, range]]:
        """All that a retracted request needs to go on."""
        length, transfer = request.seqlen - 1, f"{self._ours} {number}"
        slots = self._table[request.kv.req_pool_idx, :length].long()
        yield transfer, self._pool, slots, range(length)
        if self._window:
            first = self._window.first_page(length) * self._pool.page
            yield f"{transfer} swa", self._window.pool, self._window.slots(slots[first:]), range(first, length)
        if self._state:
            slot = request.kv.mamba_pool_idx.long().reshape(1)
            yield f"{transfer} mamba", self._state.pool, slot, range(length - 1, length)

    def back_up(self, number: int, request: Any) -> None:
        def landed(transfer: str, pool: KVPool, slots: Array) -> None:
            self._probe.send(number, transfer, pool, to_runs(slots))

        self.backed_up.add(request)
        for transfer, pool, slots, _ in self._held(number, request):
            self._submit([slots], partial(landed, transfer, pool))

    def restore(self, number: int, request: Any) -> None:
        if request in self.backed_up and number not in self._open:
            for transfer, pool, slots, positions in self._held(number, request):
                self._received(number, request, pool, slots, positions, {"transfer": transfer})
            if self._window:  # the engine may also restore pages that the window has passed
                starts = self._table[request.kv.req_pool_idx, :: self._pool.page]
                self._window.forget(starts[: self._window.first_page(request.seqlen - 1)])
        self.backed_up.discard(request)
