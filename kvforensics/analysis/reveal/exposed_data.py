"""What the slots of a finding held when they were read, and where the capture has those tokens or that KV.

Slots get reused and tokens replaced, so neither can be looked up by slot or position. Instead the checker is run
again to get each slot's context id and fingerprint at the read. Those identify the token and the bytes, in any pool.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kvforensics.analysis.core import Analysis
from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.analysis.results import Finding
from kvforensics.analysis.reveal.transcript import NO_TOKEN, Transcript
from kvforensics.analysis.tenants.exposure import positions_read
from kvforensics.check.pool import ShadowPool
from kvforensics.check.results import RawFinding, RequestResult
from kvforensics.events.model import FIRST_DIGEST, NO_FINGERPRINT, UNKNOWN, Event, Kind, split_decode
from kvforensics.events.runs import Array, covers, expand


class StoredKv(NamedTuple):
    """Where one pool's raw KV of the exposed tokens is."""

    stream: CheckedStream
    pool: int
    rows: dict[int, list[tuple[int, int]]]  # by TENSOR event: (index in the exposed positions, row in the event)


@dataclass(repr=False)
class ExposedData:
    positions: Array  # the writer's, ascending
    tokens: Array
    tensors: list[StoredKv]
    reader: RequestResult  # on the side that generated the answer
    reader_transcript: Transcript


class _SlotContent(NamedTuple):
    context: int
    fingerprint: int
    computed: int  # the event at which the KV was computed
    writer: int


class _TensorEvent(NamedTuple):
    seq: int
    fingerprints: Array
    contexts: Array  # UNKNOWN where the bytes differ from the slot's last fingerprint


def exposed_data(analysis: Analysis, finding: Finding) -> ExposedData:
    replays = [replay for stream in analysis.streams if (replay := _replay(analysis, stream, finding))]
    positions = positions_read(finding)
    tokens = np.full(len(positions), NO_TOKEN)
    for replay in replays:
        tokens = np.where(tokens == NO_TOKEN, replay.tokens_at(positions), tokens)
    tensors = [stored for replay in replays for stored in replay.stored_kv(positions)]
    best = max(replays, key=lambda replay: np.count_nonzero(replay.reader_transcript.as_of()[1] != NO_TOKEN))
    return ExposedData(positions, tokens, tensors, best.reader, best.reader_transcript)


def _replay(analysis: Analysis, stream: CheckedStream, finding: Finding) -> "_FindingReplay | None":
    index = analysis.index

    def in_stream(numbers: Iterable[int]) -> set[int]:
        return {number - stream.offset for number in index.records_of_all(numbers)} & stream.results.requests.keys()

    writer = finding.writer_number or 0
    readers = in_stream([finding.reader_number])
    writers = in_stream([writer])
    raw_findings = [
        raw
        for raw in stream.results.findings.values()
        if (raw.kind, raw.cause) == (finding.kind, finding.cause)
        and raw.reader in readers
        and raw.writer in writers
        and stream.pool_names[raw.pool] in finding.pools
    ]
    if not raw_findings:
        return None
    writers |= in_stream(index.other_sides(writer))
    # If the reader sent its KV on, the receiving side on the same rank generated the answer.
    reader = raw_findings[0].reader
    receivers = in_stream(index.other_sides(finding.reader_number))
    answering = max((local for local in receivers if stream.results.requests[local].sender == reader), default=reader)
    return _FindingReplay(stream, raw_findings, writers, answering)


class _FindingReplay:
    """Checks one stream again, and notes what the slots held each time the finding grows."""

    def __init__(self, stream: CheckedStream, findings: list[RawFinding], writers: set[int], reader: int) -> None:
        self._stream = stream
        self._findings = findings
        self._transcripts = {number: Transcript(number) for number in {*writers, reader}}
        self.reader = stream.results.requests[reader]
        self.reader_transcript = self._transcripts[reader]
        self._checker = stream.new_checker()
        self._contents: dict[int, _SlotContent] = {}  # by the writer's position
        self._tensors: dict[int, list[_TensorEvent]] = defaultdict(list)  # by pool
        self._slots_seen: dict[int, Array] = {}  # by index in `findings`
        self._run()
        self._tokens: dict[int, int] = {}  # by context id
        for writer in writers:
            for context, token in self._transcripts[writer].tokens_by_context().items():
                self._tokens[context] = max(token, self._tokens.get(context, NO_TOKEN))
        self._fill_in_contexts()

    def _run(self) -> None:
        first_read = min(finding.first_seq for finding in self._findings)
        for event in self._stream.events():
            for transcript in self._transcripts.values():
                transcript.feed(event)
            if event.kind == Kind.TENSOR:
                self._note_tensor(event)
            if event.seq < first_read:
                self._checker.feed(event)
                continue
            # A ring overwrites a slot in the step that reads it.
            is_ring_step = event.kind == Kind.DECODE and self._stream.is_ring(event.pool)
            for piece in split_decode(event, ring=True) if is_ring_step else (event,):
                self._checker.feed(piece)
                self._note_new_reads()

    def _note_new_reads(self) -> None:
        state = self._checker.state
        for index, final in enumerate(self._findings):
            finding = state.results.findings.get((final.kind, final.cause, final.pool, final.reader, final.writer))
            if finding and finding.slots is not self._slots_seen.get(index):
                self._slots_seen[index] = finding.slots
                self._note_contents(state.pools[finding.pool], finding)

    def _note_contents(self, pool: ShadowPool, finding: RawFinding) -> None:
        slots = expand(finding.slots)
        slots = slots[(pool.writer[slots] == finding.writer) & covers(finding.writer_positions, pool.position[slots])]
        columns = pool.position, pool.context, pool.fingerprint, pool.computed, pool.writer
        for position, *content in zip(*(column[slots].tolist() for column in columns), strict=True):
            self._contents.setdefault(position, _SlotContent(*content))

    def _note_tensor(self, event: Event) -> None:
        pool = self._checker.state.pools[event.pool]
        if not pool.result.info.get("recurrent"):
            slots = expand(event.runs)
            contexts = np.where(pool.fingerprint[slots] == event.digests, pool.context[slots], UNKNOWN)
            self._tensors[event.pool].append(_TensorEvent(event.seq, event.digests.copy(), contexts))

    def _fill_in_contexts(self) -> None:
        """A recurrent state, or memory that served another pool, has no context id for each token.

        Those ids are taken from the writer's transcript as it stood when the KV was computed.
        """
        if self._contents and self._stream.results.pools[self._findings[0].pool].info.get("recurrent"):
            position, state = max(self._contents.items())
            self._contents = dict.fromkeys(range(position + 1), state._replace(context=UNKNOWN))
        contexts_at: dict[tuple[int, int], Array] = {}
        for position, (context, _, computed, writer) in self._contents.items():
            if context in self._tokens:
                continue
            if (writer, computed) not in contexts_at:
                contexts_at[writer, computed] = self._transcripts[writer].as_of(computed)[0]
            contexts = contexts_at[writer, computed]
            if not len(contexts) and self._stream.results.requests[writer].carried:
                continue  # its tokens are gone with an earlier segment, but its KV may be stored
            context = int(contexts[position]) if position < len(contexts) else UNKNOWN
            self._contents[position] = _SlotContent(context, NO_FINGERPRINT, computed, writer)

    def tokens_at(self, positions: Array) -> list[int]:
        tokens = {position: self._tokens.get(content.context, NO_TOKEN) for position, content in self._contents.items()}
        return [tokens.get(position, NO_TOKEN) for position in positions.tolist()]

    def stored_kv(self, positions: Array) -> list[StoredKv]:
        rows_by_pool = {pool: self._find_rows(tensors, positions) for pool, tensors in self._tensors.items()}
        return [StoredKv(self._stream, pool, rows) for pool, rows in rows_by_pool.items() if rows]

    def _find_rows(self, tensors: list[_TensorEvent], positions: Array) -> dict[int, list[tuple[int, int]]]:
        """A row is found by its fingerprint, or else by its context id."""
        digests = [digest for content in self._contents.values() for digest in (content.fingerprint, content.context)]
        wanted = np.array([digest for digest in digests if digest >= FIRST_DIGEST], np.uint64)
        stored = np.concatenate([np.append(tensor.fingerprints, tensor.contexts) for tensor in tensors])
        seqs = np.concatenate([np.full(2 * len(tensor.contexts), tensor.seq) for tensor in tensors])
        event_rows = np.concatenate([np.tile(np.arange(len(tensor.contexts)), 2) for tensor in tensors])
        [hits] = np.isin(stored, wanted).nonzero()
        hit_of = dict(zip(stored[hits].tolist(), hits.tolist(), strict=True))
        rows = defaultdict(list)
        for index, position in enumerate(positions.tolist()):
            content = self._contents.get(position)
            hit = hit_of.get(content.fingerprint, hit_of.get(content.context)) if content else None
            if hit is not None:
                rows[int(seqs[hit])].append((index, int(event_rows[hit])))
        return rows
