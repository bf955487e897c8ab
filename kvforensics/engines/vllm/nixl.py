"""Transfers from prefill to decode over NIXL. Decode pulls the blocks that it lacks, or has prefill push them."""

import hashlib
import itertools
import re
from collections import defaultdict, deque
from typing import Any, NamedTuple

from kvforensics.engines.common import cdiv
from kvforensics.engines.vllm.blocks import BlockTracker, GroupPool
from kvforensics.engines.vllm.kv_transfer import ConnectorRecorder, KVLoad, OpenTransfer, num_kv_heads, on_device
from kvforensics.events.runs import expand
from kvforensics.probe import tp_mapping
from kvforensics.probe.hooks import attach_always
from kvforensics.probe.probe import Probe
from kvforensics.probe.ranks import Rank

_READ_NOTIFICATION = re.compile(rb"(?!HB:).*:(\d+)", re.DOTALL)  # a request's id, and how many ranks read it
_PUSH_REGISTRATION = re.compile(rb"PUSH_REG:.*decode_tp_size(.)", re.DOTALL)  # msgpack has a small number in one byte
_RANDOM_SUFFIX = re.compile(r"-[0-9a-f]{8}$")
_FAN_OUTS_ATTRIBUTE = "_kvforensics_fan_outs"
_LIKELY_FAN_OUTS = (2, 4, 8)


class _Prefill(NamedTuple):
    """The instance that a load comes from."""

    transfer_id: str
    tp_size: int
    dcp_size: int


class _Receipt(NamedTuple):
    target: GroupPool
    block_ids: list[int]
    transfers: list[str]  # one for each sending rank
    info: dict[str, Any]


class _Offer(NamedTuple):
    request: int
    block_tables: list[list[int]]
    num_tokens: int


def _fan_outs(agent: Any, tp_size: int) -> tuple[int, ...]:
    """How many decode ranks share one of ours, for each size of decode instance that has used this one so far.

    Prefill offers its blocks before it knows who will take them. Only decode's notifications to its NIXL agent tell.
    """
    if _FAN_OUTS_ATTRIBUTE not in vars(agent):  # an agent outlives a recording, and is hooked only once
        seen: set[int] = set()

        def note(notifications: dict[str, list[bytes]]) -> None:
            for message in itertools.chain.from_iterable(notifications.values()):
                if registration := _PUSH_REGISTRATION.match(message):
                    seen.add(ord(registration[1]) // tp_size)
                elif read := _READ_NOTIFICATION.fullmatch(message):
                    seen.add(int(read[1]))

        setattr(agent, _FAN_OUTS_ATTRIBUTE, seen)
        attach_always(agent, "get_new_notifs", note, after=True)
    return tuple(getattr(agent, _FAN_OUTS_ATTRIBUTE)) or _LIKELY_FAN_OUTS


def _push_id(request_id: str, transfer_id: object) -> str:
    """What pairs the two sides of a push: the router's `transfer_id`, or before 0.36.0 the id that the client gave."""
    return transfer_id if isinstance(transfer_id, str) else _RANDOM_SUFFIX.sub("", request_id)


class NixlRecorder(ConnectorRecorder):
    def __init__(self, probe: Probe, blocks: BlockTracker, rank: Rank, connector: Any, vllm_config: Any) -> None:
        super().__init__(probe, blocks, rank.shard)
        self._rank = rank
        self._is_push = type(connector).__name__ == "NixlPushConnector"
        self._model_heads = num_kv_heads(vllm_config.model_config)
        self._dcp_size = vllm_config.parallel_config.decode_context_parallel_size
        self._worker = connector.connector_worker
        if agent := getattr(self._worker, "nixl_wrapper", None):  # a push is registered before its blocks are offered
            _fan_outs(agent, rank.tensor_ranks)
        self._prefills: dict[str, deque[_Prefill]] = defaultdict(deque)  # of this step's loads, by `remote_id`
        self._receipts: dict[int, list[_Receipt]] = {}  # by request
        # By `remote_id`. An offer comes before its push if the scheduler is idle, or the guard keeps the push back.
        self._push_ids: dict[str, str] = {}
        self._early_offers: dict[str, _Offer] = {}

    def before_step(self, metadata: Any) -> None:
        self._prefills.clear()
        for request_id, meta in metadata.reqs_to_recv.items():
            if any(meta.local_block_ids):  # else it only tells prefill to free its blocks
                remote_id = f"{meta.remote.engine_id} {meta.remote.request_id}"
                transfer_id = remote_id
                if registration := metadata.push_registrations.get(request_id):
                    transfer_id = f"{meta.remote.engine_id} {_push_id(request_id, registration.get('transfer_id'))}"
                self._prefills[remote_id].append(_Prefill(transfer_id, meta.tp_size, meta.dcp_size))
        if self._is_push:
            engine_id = self._worker.engine_id
            self._push_ids = {
                f"{engine_id} {request_id}": f"{engine_id} {_push_id(request_id, pushed[-1])}"
                for request_id, pushed in metadata.push_finished_blocks.items()
            }
            for remote_id, push_id in self._push_ids.items():
                if offer := self._early_offers.pop(remote_id, None):
                    self._send(push_id, offer)

    # Prefill

    def offer(self, request: int, remote_id: str, block_tables: list[list[int]], num_tokens: int) -> None:
        offer = _Offer(request, block_tables, num_tokens)
        if not self._is_push:
            self._send(remote_id, offer)
        elif remote_id in self._push_ids:
            self._send(self._push_ids[remote_id], offer)
        else:
            self._early_offers[remote_id] = offer

    def _send(self, transfer_id: str, offer: _Offer) -> None:
        if self._dcp_size > 1:
            return
        fan_outs = _fan_outs(self._worker.nixl_wrapper, self._rank.tensor_ranks)
        for group_id, table in zip(self._worker.kv_cache_config.transfer_group_ids, offer.block_tables, strict=True):
            group_pool = self._blocks.pools.get(group_id)
            block_ids = [block for block in table if block]
            if group_pool is None or not block_ids:
                continue
            pool = group_pool.pool
            runs = group_pool.runs(block_ids[-1:] if group_pool.state_recorder else block_ids)
            info: dict[str, Any] = {"position": _first_position(group_pool, block_ids, offer.num_tokens)}
            if not self._is_push:
                info["offered"] = True  # decode learns of these blocks only from the request's last output
            name = self._name(transfer_id, group_pool, self._shard)
            self._probe.send(offer.request, name, pool, runs, **info)
            splits = {tuple(tp_mapping.split_shards(self._rank, pool, fan_out)) for fan_out in fan_outs}
            for shards in sorted(filter(None, splits)):
                names = [self._name(transfer_id, group_pool, shard) for shard in shards]
                self._probe.head_transfers.send(offer.request, names, pool, runs, **info)

    # Decode

    def _start_load(self, load: KVLoad) -> None:
        prefills = self._prefills[load.remote_id]
        prefill = prefills.popleft() if prefills else None
        for group_pool in self._blocks.pools.values():
            block_ids = load.block_ids(group_pool, load.start)
            # With decode context parallelism, the two sides' blocks hold different positions.
            if prefill is None or not load.is_async or max(prefill.dcp_size, self._dcp_size) > 1:
                self._unknown_blocks += block_ids
            elif block_ids:
                self._reserve(load.request, prefill, group_pool, block_ids)

    def _reserve(self, request: int, prefill: _Prefill, group_pool: GroupPool, block_ids: list[int]) -> None:
        senders = tp_mapping.senders_of(self._rank, group_pool.pool, prefill.tp_size, self._model_heads)
        names = [self._name(prefill.transfer_id, group_pool, shard) for shard in senders.shards]
        if group_pool.state_recorder:
            block_ids = block_ids[-1:]
        self._receipts.setdefault(request, []).append(_Receipt(group_pool, block_ids, names, senders.info))
        for name in names:
            self._open(request, OpenTransfer(name, group_pool, block_ids))

    def finish_load(self, request: int, succeeded: bool) -> None:
        for receipt in self._receipts.pop(request, ()):
            if succeeded:
                self._record_receipt(request, receipt)
        super().finish_load(request, succeeded)

    def cancel_load(self, request: int) -> None:
        self._receipts.pop(request, None)
        if self._early_offers:  # its blocks were never pushed
            self._early_offers = {name: offer for name, offer in self._early_offers.items() if offer.request != request}
        super().cancel_load(request)

    def _record_receipt(self, request: int, receipt: _Receipt) -> None:
        pool = receipt.target.pool
        stop = self._async_loads[request].stop
        first = _first_position(receipt.target, receipt.block_ids, stop)
        slots = expand(receipt.target.runs(receipt.block_ids))
        indices = on_device(pool, slots)
        info = receipt.info | {"position": first}
        self._probe.head_transfers.receive(request, receipt.transfers, pool, indices, range(first, stop), **info)
        self._blocks.mark_overwritten(receipt.target, receipt.block_ids)

    def _complete(self, request: int, transfer: OpenTransfer) -> None:
        self._probe.release_receive_slots(transfer.target.pool, transfer.runs)

    def _name(self, transfer_id: str, group_pool: GroupPool, shard: str) -> str:
        """The same on both sides if they share a key. The hash is keyed, as a client may have chosen the id."""
        text = f"{shard} {group_pool.group.id} {transfer_id}".encode(errors="replace")
        return hashlib.blake2b(text, key=self._probe.source.settings.seed.encode(), digest_size=16).hexdigest()


def _first_position(group_pool: GroupPool, last_blocks: list[int], num_tokens: int) -> int:
    """A state is at the position of the last token that it covers."""
    if group_pool.state_recorder:
        return num_tokens - 1
    block_size = group_pool.group.block_size
    return (cdiv(num_tokens, block_size) - len(last_blocks)) * block_size
