"""What the slots of a finding held when they were read, and where the capture has that token or that KV.

Slots are reused and tokens replaced, so neither is looked up by its place. The checker runs again and gives each
slot's stamp at the read. Its context id and its fingerprint then name the token and the bytes, in any pool.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.analysis.request_index.ranks import Ranks
from kvforensics.analysis.reveal.transcript import NO_TOKEN, Transcript
from kvforensics.check.checker import Checker
from kvforensics.check.pool import ShadowPool
from kvforensics.check.results import RawFinding, RequestResult
from kvforensics.events.model import FIRST_DIGEST, NO_FINGERPRINT, UNKNOWN, Event, Kind, Record, split_decode
from kvforensics.events.runs import Array, covers, expand


class Stored(NamedTuple):
    """One pool's raw KV for some exposed tokens: by TENSOR event, pairs of an index in the exposure and a row."""

    part: CheckedStream
    pool: int
    rows: dict[int, list[tuple[int, int]]]


@dataclass(repr=False)
class ExposedData:
    positions: Array  # the writer's, rising
    tokens: Array
    tensors: list[Stored]
    reader: RequestResult  # on the side that generated the answer
    reader_transcript: Transcript


class _Stamp(NamedTuple):
    context: int
    fingerprint: int
    computed: int
    writer: int


class _Tensor(NamedTuple):
    seq: int
    fingerprints: Array
    contexts: Array  # unknown where the bytes are not those that the stamp was last seen with


class _Replay:
    """One part's share of a finding."""

    def __init__(self, part: CheckedStream, findings: list[RawFinding], writers: set[int]) -> None:
        self.part, self._findings, requests = part, findings, part.results.requests
        receivers = {each.sender: number for number, each in requests.items() if each.sender}
        writers = writers | {receivers[each] for each in writers if each in receivers}
        self._writers = writers | {sender for sender, receiver in receivers.items() if receiver in writers}
        self.reader = receivers.get(findings[0].reader, findings[0].reader)
        self.transcripts = {number: Transcript(number) for number in {*self._writers, self.reader}}
        self.stamps: dict[int, _Stamp] = {}  # by the writer's position
        self.tensors: dict[int, list[_Tensor]] = defaultdict(list)  # by pool
        self._checker = Checker()
        self._noted: dict[int, Array] = {}
        self._run()
        self._resolve()

    def _run(self) -> None:
        first = min(each.first_seq for each in self._findings)
        for event in self.part.events():
            for transcript in self.transcripts.values():
                transcript.feed(event)
            if event.kind == Kind.TENSOR:
                self._note_tensor(event)
            # A ring overwrites a slot in the step that reads it.
            split = event.seq >= first and event.kind == Kind.DECODE and self.part.is_ring(event.pool)
            for each in split_decode(event, ring=True) if split else (event,):
                self._checker.feed(each)
                if event.seq >= first:
                    self._note_stamps()

    def _note_stamps(self) -> None:
        state = self._checker.state
        for index, final in enumerate(self._findings):
            finding = state.results.findings.get((final.kind, final.cause, final.pool, final.reader, final.writer))
            if finding and finding.slots is not self._noted.get(index):
                self._noted[index] = finding.slots
                self._note_slots(state.pools[finding.pool], finding)

    def _note_slots(self, pool: ShadowPool, finding: RawFinding) -> None:
        slots = expand(finding.slots)
        slots = slots[(pool.writer[slots] == finding.writer) & covers(finding.writer_positions, pool.position[slots])]
        columns = pool.position, pool.context, pool.fingerprint, pool.computed, pool.writer
        for position, *stamp in zip(*(column[slots].tolist() for column in columns), strict=True):
            self.stamps.setdefault(position, _Stamp(*stamp))

    def _note_tensor(self, event: Event) -> None:
        pool, slots = self._checker.state.pools[event.pool], expand(event.runs)
        if not pool.result.info.get("recurrent"):
            contexts = np.where(pool.fingerprint[slots] == event.digests, pool.context[slots], UNKNOWN)
            self.tensors[event.pool].append(_Tensor(event.seq, event.digests.copy(), contexts))

    def _resolve(self) -> None:
        self.tokens: dict[int, int] = {}  # by context id
        for number in self._writers:
            for context, token in self.transcripts[number].ever().items():
                self.tokens[context] = max(token, self.tokens.get(context, NO_TOKEN))
        if self.stamps and self.part.results.pools[self._findings[0].pool].info.get("recurrent"):
            # A state stands for all tokens up to its position.
            position, state = max(self.stamps.items())
            self.stamps = dict.fromkeys(range(position + 1), state._replace(context=UNKNOWN))
        # Nor does memory that served another pool keep its context id. Such tokens are found by their time.
        then: dict[tuple[int, int], Array] = {}
        for position, (context, _, computed, writer) in self.stamps.items():
            if context not in self.tokens:
                if (writer, computed) not in then:
                    then[writer, computed] = self.transcripts[writer].as_of(computed)[0]
                contexts = then[writer, computed]
                if not len(contexts) and self.part.results.requests[writer].carried:
                    continue  # its tokens are gone with an earlier segment, but its KV may be stored
                context = int(contexts[position]) if position < len(contexts) else UNKNOWN
                self.stamps[position] = _Stamp(context, NO_FINGERPRINT, computed, writer)

    def stored(self, positions: Array) -> list[Stored]:
        found = (Stored(self.part, pool, self._rows(tensors, positions)) for pool, tensors in self.tensors.items())
        return [each for each in found if each.rows]

    def _rows(self, tensors: list[_Tensor], positions: Array) -> dict[int, list[tuple[int, int]]]:
        digests = np.concatenate([np.append(each.fingerprints, each.contexts) for each in tensors])
        seqs = np.concatenate([np.full(2 * len(each.contexts), each.seq) for each in tensors])
        places = np.concatenate([np.tile(np.arange(len(each.contexts)), 2) for each in tensors])
        wanted = [digest for stamp in self.stamps.values() for digest in stamp[:2] if digest >= FIRST_DIGEST]
        [hits] = np.isin(digests, np.array(wanted, np.uint64)).nonzero()
        entries = dict(zip(digests[hits].tolist(), hits.tolist(), strict=True))
        rows = defaultdict(list)
        for index, position in enumerate(positions.tolist()):
            stamp = self.stamps.get(position)
            if stamp and (entry := entries.get(stamp.fingerprint, entries.get(stamp.context))) is not None:
                rows[int(seqs[entry])].append((index, int(places[entry])))
        return rows


def _replay(record: Record, part: CheckedStream, ranks: Ranks) -> _Replay | None:
    def on_this_part(role: str) -> set[int]:
        return {number - part.offset for number in ranks.records(record[role])} & part.results.requests.keys()

    readers, writers = on_this_part("reader_number"), on_this_part("writer_number")
    findings = [
        each
        for each in part.results.findings.values()
        if (each.kind, each.cause) == (record["kind"], record["cause"])
        and each.reader in readers
        and each.writer in writers
        and part.pool_names[each.pool] in record["pools"]
    ]
    return _Replay(part, findings, writers) if findings else None


def exposure_of(record: Record, parts: Sequence[CheckedStream], ranks: Ranks) -> ExposedData:
    replays = [replay for part in parts if (replay := _replay(record, part, ranks))]
    positions = expand(np.array(record["writer_positions"], np.int64))
    if record["recurrent"]:
        positions = np.arange(positions[-1] + 1)
    tokens = np.full(len(positions), NO_TOKEN)
    for replay in replays:
        known = {at: replay.tokens.get(stamp.context, NO_TOKEN) for at, stamp in replay.stamps.items()}
        tokens = np.where(tokens == NO_TOKEN, [known.get(at, NO_TOKEN) for at in positions.tolist()], tokens)
    best = max(replays, key=lambda each: np.count_nonzero(each.transcripts[each.reader].as_of()[1] != NO_TOKEN))
    tensors = [stored for replay in replays for stored in replay.stored(positions)]
    return ExposedData(
        positions, tokens, tensors, best.part.results.requests[best.reader], best.transcripts[best.reader]
    )
