"""The messages between collectors. Everything that a peer sends is validated here, before anything acts on it."""

import itertools
import json
import struct
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
from cachetools import TTLCache

from kvforensics.check.causes import CAUSES
from kvforensics.check.checker import CUT_SHORT
from kvforensics.check.peer_transfers import LABELS
from kvforensics.check.pending_transfers import PendingTransfer
from kvforensics.check.results import TaintOrigin
from kvforensics.check.transfer_summary import RemoteRequest, RunLengths, TransferSummary
from kvforensics.collector.peers.channel import ChannelError
from kvforensics.events.fields import MAX_NAME_LENGTH
from kvforensics.events.model import MAX_POSITION
from kvforensics.events.public_events import STATUSES

MAX_REPLY_BYTES = 1 << 26
MAX_QUERIES_BYTES = 1 << 20
MAX_TRANSFER_ID_LENGTH = 256

# What the receiving node tells the senders about a transfer.
WANT = "want"  # slots are reserved, so send the summary
ABANDON = "abandon"  # the engine has given up, though the KV may still arrive
TAKE = "take"  # one rank has received the KV
FORGET = "forget"  # no summary is needed any more

_QUERIES_PER_MESSAGE = 256
_MAX_HEADER_BYTES = 1 << 22
_HEADER_LENGTH = struct.Struct("<I")
_COLUMNS = 5
_MAX_ID = (1 << 31) - 1  # of the sender's numbers for requests and taints
_STATUSES = (*STATUSES, "open", "unknown", CUT_SHORT)
_MALFORMED = "it sent a message that this version does not understand"

_CACHE_BYTES = 1 << 28
_CACHE_ENTRIES = 8192
_CACHE_SECONDS = 900.0
_Reply = TypeVar("_Reply")


class TransferQuery(NamedTuple):
    verb: str
    transfer: str
    receivers: int = 1  # for TAKE: how many ranks receive the same transfer


class TransferReply(NamedTuple):
    transfer: str
    summary: TransferSummary
    size: int = 0  # of the message that it was decoded from

    @property
    def complete(self) -> bool:
        """Whether the transfer's last piece has been sent."""
        return self.summary.pending is not None and self.summary.pending.complete


def reply_cache(size_of: Callable[[_Reply], int]) -> "TTLCache[str, _Reply]":
    """Replies by transfer id, limited in bytes and age. Each counts as at least `min_size`, to limit their number."""
    min_size = _CACHE_BYTES // _CACHE_ENTRIES
    return TTLCache(_CACHE_BYTES, _CACHE_SECONDS, getsizeof=lambda reply: max(size_of(reply), min_size))


def _require(condition: object) -> None:
    if not condition:
        raise ValueError


def _number(value: Any, maximum: int) -> int:
    _require(type(value) is int and 0 <= value <= maximum)
    return int(value)


def _text(value: Any, max_length: int = MAX_NAME_LENGTH) -> str:
    _require(isinstance(value, str) and len(value) <= max_length)
    return str(value)


def encode_queries(queries: list[TransferQuery]) -> list[bytes]:
    starts = range(0, len(queries), _QUERIES_PER_MESSAGE)
    return [json.dumps(queries[start : start + _QUERIES_PER_MESSAGE]).encode() for start in starts]


def decode_queries(message: bytes) -> list[TransferQuery]:
    try:
        queries = [
            TransferQuery(verb, _text(transfer, MAX_TRANSFER_ID_LENGTH), _number(receivers, 1 << 16))
            for verb, transfer, receivers in json.loads(message)
        ]
        _require(all(query.verb in (WANT, ABANDON, TAKE, FORGET) for query in queries))
    except (ValueError, TypeError, RecursionError):
        raise ChannelError(_MALFORMED) from None
    return queries


def encode_reply(reply: TransferReply) -> bytes | None:
    """A JSON header, and then the summary's columns. None if it is too large."""
    summary = reply.summary
    assert summary.pending
    columns: list[bytes] = [summary.writers, summary.position_offsets, summary.taints]
    columns += [np.asarray(digests, "<u8").tobytes() for digests in (summary.contexts, summary.fingerprints)]
    requests = [
        [number, {key: str(value)[:MAX_NAME_LENGTH] for key, value in labels.items()}, *rest]
        for number, (labels, *rest) in summary.labels.items()
    ]
    origins = [[taint, *origin] for taint, origin in summary.origins.items()]
    sizes = list(map(len, columns))
    sender = summary.pending.request
    fields = [reply.transfer, reply.complete, sender, summary.pending.position, requests, origins, sizes]
    header = json.dumps(fields, default=int).encode()
    if len(header) > _MAX_HEADER_BYTES or _HEADER_LENGTH.size + len(header) + sum(sizes) > MAX_REPLY_BYTES:
        return None
    return b"".join([_HEADER_LENGTH.pack(len(header)), header, *columns])


def _decode_request(labels: Any, prompt_length: Any, status: Any, rejected: Any) -> RemoteRequest:
    _require(isinstance(labels, dict) and "name" in labels and labels.keys() <= set(LABELS) and status in _STATUSES)
    valid_labels = {key: _text(value) for key, value in labels.items()}
    return RemoteRequest(valid_labels, _number(prompt_length, MAX_POSITION), status, rejected is True)


def _decode_run_lengths(data: memoryview, slots: int) -> RunLengths:
    _require(len(data) % 16 == 0)
    column = RunLengths(data)
    _require(((column.lengths > 0) & (column.lengths <= slots)).all() and column.lengths.sum() == slots)
    return column


def _decode_summary(
    pending: PendingTransfer, requests: Any, origins: Any, columns: list[memoryview]
) -> TransferSummary:
    *run_lengths, contexts, fingerprints = columns
    pending.size = len(contexts) // 8
    writers, offsets, taints = (_decode_run_lengths(data, pending.size) for data in run_lengths)
    summary = TransferSummary(
        pending,
        writers=writers,
        position_offsets=offsets,
        taints=taints,
        origins={
            _number(taint, _MAX_ID): TaintOrigin(cause, _number(reader, _MAX_ID), _number(writer, _MAX_ID))
            for taint, cause, reader, writer in origins
        },
        contexts=np.frombuffer(contexts, "<u8").copy(),
        fingerprints=np.frombuffer(fingerprints, "<u8").copy(),
        labels={_number(number, _MAX_ID): _decode_request(*fields) for number, *fields in requests},
    )
    _require(len(fingerprints) in (0, len(contexts)))
    _require(pending.request and summary.requests == summary.labels.keys())
    _require(set(taints.values.tolist()) - {0} == summary.origins.keys())
    _require(all(origin.cause in CAUSES and origin.reader for origin in summary.origins.values()))
    # Every slot's position, which is its offset plus its index, must be from 0 to MAX_POSITION.
    stops = offsets.lengths.cumsum()
    _require(((offsets.values >= offsets.lengths - stops) & (offsets.values <= MAX_POSITION + 1 - stops)).all())
    return summary


def decode_reply(message: bytes) -> TransferReply:
    try:
        [header_bytes] = _HEADER_LENGTH.unpack_from(message)
        end = _HEADER_LENGTH.size + header_bytes
        _require(header_bytes <= _MAX_HEADER_BYTES and end <= len(message))
        transfer, complete, sender, position, requests, origins, sizes = json.loads(message[_HEADER_LENGTH.size : end])
        _require(len(sizes) == _COLUMNS)
        bounds = list(itertools.accumulate((_number(size, len(message)) for size in sizes), initial=end))
        _require(bounds[-1] == len(message))
        columns = [memoryview(message)[start:stop] for start, stop in itertools.pairwise(bounds)]
        pending = PendingTransfer(_number(sender, _MAX_ID), _number(position, MAX_POSITION), complete=complete is True)
        summary = _decode_summary(pending, requests, origins, columns)
        return TransferReply(_text(transfer, MAX_TRANSFER_ID_LENGTH), summary, len(message))
    except (ValueError, TypeError, RecursionError, struct.error):
        raise ChannelError(_MALFORMED) from None
