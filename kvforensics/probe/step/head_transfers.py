"""Recording transfers between ranks that hold different numbers of KV heads.

A fingerprint covers all of a rank's heads, so the two sides' cannot be compared. The side with more heads therefore
also fingerprints the part that each rank of the other side holds, and records each part as a transfer of its own.
"""

from typing import Any

from torch import Tensor

from kvforensics.events.model import LAST_PIECE, Event, Kind
from kvforensics.events.runs import Array, expand
from kvforensics.probe.cache.pool import KVPool
from kvforensics.probe.step.fingerprinter import Fingerprinter
from kvforensics.probe.transport.source import EventSource


class HeadTransferRecorder:
    def __init__(self, source: EventSource, fingerprinter: Fingerprinter) -> None:
        self._source = source
        self._fingerprinter = fingerprinter

    def send(
        self,
        request: int,
        transfers: list[str],
        pool: KVPool,
        runs: Array,
        at: int = 0,
        reserved: int = 0,
        last: bool = True,
        **info: Any,
    ) -> None:
        """Like `Probe.send`, with an equal part of the heads for each of the `transfers`."""
        step = self._fingerprinter.step
        ref = LAST_PIECE if last else 0
        sends = [
            Event(Kind.SEND, request, pool.number, at, reserved, step, ref, runs=runs, info={"transfer": name, **info})
            for name in transfers
        ]
        self._fingerprinter.emit_split_sends(pool, expand(runs), sends)
        self._source.flush()

    def receive(
        self, request: int, transfers: list[str], pool: KVPool, slots: Tensor, positions: range, **info: Any
    ) -> None:
        """Like `Probe.receive`, with an equal part of the heads from each of the `transfers`."""

        def receipt(transfer: str, **more: Any) -> Event:
            event = Event(Kind.RECEIVE, request, pool.number, positions.start, positions.stop, self._fingerprinter.step)
            event.info = {"transfer": transfer, **info, **more}
            return event

        if len(transfers) == 1:
            self._fingerprinter.emit_receive(pool, slots, receipt(transfers[0]))
        else:
            parts = [receipt(transfer, part=True) for transfer in transfers]
            self._fingerprinter.emit_receive(pool, slots, receipt(f"{transfers[0]} whole", parts=len(parts)), parts)
