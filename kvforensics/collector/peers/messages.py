"""What collectors say to each other. All that comes in is checked here, before anything acts on it."""

import json
import struct
from typing import Any, NamedTuple

import numpy as np

from kvforensics.check.checker import CUT_SHORT
from kvforensics.check.pool import SlotProvenance
from kvforensics.check.remote import Remote, RemoteRequest
from kvforensics.check.results import CAUSES, TaintOrigin
from kvforensics.collector.peers.channel import ChannelError
from kvforensics.events.fields import MAX_NAME_LENGTH
from kvforensics.events.model import MAX_POSITION
from kvforensics.events.public_events import STATUSES

MAX_ANSWER_BYTES, MAX_WISHES_BYTES = 1 << 26, 1 << 20
MAX_TRANSFER_LENGTH = _WISHES_A_MESSAGE = 256
# The receiver awaits the transfer; has given up on it, though it may yet land; has received it; needs it no more.
WANT, ABANDON, TAKE, FORGET = "want", "abandon", "take", "forget"

_MAX_HEAD_BYTES = 1 << 22
_HEAD = struct.Struct("<I")
_COLUMNS = {"context": "<u8", "fingerprint": "<u8", "writer": "<i4", "position": "<i4", "taint": "<i4"}
_SLOT_BYTES = sum(np.dtype(each).itemsize for each in _COLUMNS.values())
_LABELS = {"name", "client_id", "tenant", "salt"}
_STATUSES = (*STATUSES, "open", "unknown", CUT_SHORT)
_MALFORMED = "it sent a message that this version does not understand"


class TransferQuery(NamedTuple):
    verb: str
    transfer: str
    receivers: int = 1  # of TAKE: how many ranks take the same parcel


class TransferReply(NamedTuple):
    remote: Remote
    whole: bool


def _require(condition: object) -> None:
    if not condition:
        raise ValueError


def _number(value: Any, most: int) -> int:
    _require(type(value) is int and 0 <= value <= most)
    return int(value)


def _text(value: Any, most: int = MAX_NAME_LENGTH) -> str:
    _require(isinstance(value, str) and len(value) <= most)
    return str(value)


def encode_wishes(wishes: list[TransferQuery]) -> list[bytes]:
    starts = range(0, len(wishes), _WISHES_A_MESSAGE)
    return [json.dumps(wishes[start : start + _WISHES_A_MESSAGE]).encode() for start in starts]


def decode_wishes(message: bytes) -> list[TransferQuery]:
    try:
        wishes = [
            TransferQuery(verb, _text(id, MAX_TRANSFER_LENGTH), _number(n, 1 << 16))
            for verb, id, n in json.loads(message)
        ]
        _require(all(each.verb in (WANT, ABANDON, TAKE, FORGET) for each in wishes))
    except (ValueError, TypeError, RecursionError):
        raise ChannelError(_MALFORMED) from None
    return wishes


def encode_answer(answer: TransferReply) -> bytes | None:
    """None if it is too large."""
    remote = answer.remote
    parties = [
        party._replace(labels={key: str(value)[:MAX_NAME_LENGTH] for key, value in party.labels.items()})
        for party in remote.parties
    ]
    head = json.dumps([remote.transfer, answer.whole, remote.position, parties, remote.origins], default=int).encode()
    size = _HEAD.size + len(head) + len(remote.stamps.context) * _SLOT_BYTES
    if len(head) > _MAX_HEAD_BYTES or size > MAX_ANSWER_BYTES:
        return None
    columns = (np.ascontiguousarray(getattr(remote.stamps, name), dtype).data for name, dtype in _COLUMNS.items())
    return b"".join([_HEAD.pack(len(head)), head, *columns])


def _party(labels: Any, prompt_length: Any, status: Any, rejected: Any) -> RemoteRequest:
    _require(isinstance(labels, dict) and "name" in labels and labels.keys() <= _LABELS and status in _STATUSES)
    after_check = {key: _text(value) for key, value in labels.items()}
    return RemoteRequest(after_check, _number(prompt_length, MAX_POSITION), status, rejected is True)


def _stamps(data: memoryview, most: dict[str, int]) -> SlotProvenance:
    slots, rest = divmod(len(data), _SLOT_BYTES)
    _require(not rest)
    columns = {}
    for name, dtype in _COLUMNS.items():
        column = columns[name] = np.frombuffer(data, dtype, slots).copy()
        _require(name not in most or 0 <= column.min(initial=0) <= column.max(initial=0) <= most[name])
        data = data[column.nbytes :]
    return SlotProvenance(computed=np.broadcast_to(np.int64(0), slots), **columns)


def decode_answer(message: bytes) -> TransferReply:
    try:
        end = _HEAD.size + _number(_HEAD.unpack_from(message)[0], min(_MAX_HEAD_BYTES, len(message) - _HEAD.size))
        transfer, whole, position, parties, origins = json.loads(message[_HEAD.size : end])
        _require(parties)
        parties = [_party(*each) for each in parties]
        origins = [TaintOrigin(cause, _number(a, len(parties)), _number(b, len(parties))) for cause, a, b in origins]
        _require(all(each.cause in CAUSES for each in origins))
        most = {"writer": len(parties), "position": MAX_POSITION, "taint": len(origins)}
        stamps = _stamps(memoryview(message)[end:], most)
        remote = Remote(_text(transfer, MAX_TRANSFER_LENGTH), _number(position, MAX_POSITION), stamps, parties, origins)
    except (ValueError, TypeError, RecursionError, struct.error):
        raise ChannelError(_MALFORMED) from None
    return TransferReply(remote, whole is True)
