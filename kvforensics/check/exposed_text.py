"""The text that a foreign read exposed, as context ids, and the requests that the checker knows to have sent it.

Equal ids mean equal text from the first token on. So whoever had one of the ids had all those before it.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from kvforensics.check.results import RawFinding
from kvforensics.check.state import CheckerState
from kvforensics.events.model import FIRST_DIGEST, MAX_POSITION, NO_DIGESTS, NO_NUMBERS, Event, Kind
from kvforensics.events.runs import Array, covers, expand, single, to_runs

_MAX_COMPARISONS = 200_000  # of a text with a request, for all the texts of one search
_MIN_SENDERS = 64  # also the most that are kept for text which the reader had sent too


@dataclass
class ExposedText:
    reader: int
    writer: int
    positions: Array = field(default_factory=lambda: NO_NUMBERS)  # the writer's, ascending
    contexts: Array = field(default_factory=lambda: NO_DIGESTS)
    senders: dict[int, int] = field(default_factory=dict)  # by request, the last of the positions that it had
    samples: Event | None = None  # of the writer's ids, by which a later checkpoint tells who had not sent the text

    def note_contexts(self, state: CheckerState, finding: RawFinding) -> None:
        """Call it soon after the read: the slots may be written again, and the writer forgotten."""
        wanted = finding.writer_positions
        if state.results.pools[finding.pool].info.get("recurrent"):
            wanted = single(0, wanted.item(-1))  # a state stands for all tokens up to its own
        positions = [self.positions]
        contexts = [self.contexts]
        if pool := state.pools.get(finding.pool):
            slots = expand(finding.slots)
            slots = slots[(pool.writer[slots] == self.writer) & covers(wanted, pool.position[slots])]
            positions.append(pool.position[slots])
            contexts.append(pool.context[slots])
        if self.writer in state.sequences:
            positions.append(expand(wanted))
            contexts.append(state.sequence(self.writer).contexts(0, wanted.item(-1))[positions[-1]])
        all_contexts = np.concatenate(contexts)
        known = all_contexts >= FIRST_DIGEST
        self.positions, firsts = np.unique(np.concatenate(positions)[known], return_index=True)
        self.contexts = all_contexts[known][firsts]
        if state.senders and not self.samples:
            self.samples = state.senders.samples_of(self.writer, state.sequences).to_event()

    def note_sender(self, request: int, position: int) -> None:
        self.senders[request] = max(position, self.senders.get(request, 0))

    def events(self) -> list[Event]:
        """The largest comes last, so that it can be dropped first."""
        samples = [replace(self.samples)] if self.samples else []
        if not len(self.positions):
            return samples
        senders = {self.writer: self.positions.item(-1)}
        senders |= {request: last for request, last in self.senders.items() if request != self.writer}
        sizes = self.positions.searchsorted(list(senders.values()), "right")
        fit = max(int(np.count_nonzero(sizes.cumsum() <= MAX_POSITION)), 1)
        numbers = np.concatenate([list(senders)[:fit], sizes[:fit]], dtype=np.int64)
        event = Event(Kind.EXPOSED, stop=fit, runs=to_runs(self.positions), numbers=numbers, digests=self.contexts)
        return [*samples, event]


def find_senders(state: CheckerState, texts: Sequence[ExposedText]) -> None:
    """One pass over the remembered requests and the pools, however many texts there are."""
    texts = [text for text in texts if len(text.positions)]
    if not texts:
        return
    state.flush_decodes()
    _search_sequences(state, texts)
    _search_pools(state, texts)


def _shared_length(state: CheckerState, request: int, text: ExposedText) -> int:
    """How many of the text's positions the request had."""
    if (sequence := state.sequences.get(request)) is None:
        return 0
    positions = text.positions[: text.positions.searchsorted(sequence.result.length)]
    same = np.flatnonzero(sequence.all_contexts()[positions] == text.contexts[: len(positions)])
    return int(same[-1]) + 1 if len(same) else 0


def _search_sequences(state: CheckerState, texts: Sequence[ExposedText]) -> None:
    # Thousands may share a system prompt with the reader. Those who sent more than the reader did matter most.
    max_senders = max(_MAX_COMPARISONS // len(texts), _MIN_SENDERS)
    searches: list[tuple[ExposedText, int, int]] = []  # the index in the text to look for, and how many senders to keep
    for text in texts:
        common = _shared_length(state, text.reader, text)
        if common:
            text.note_sender(text.reader, text.positions.item(common - 1))
        if common < len(text.positions):
            searches.append((text, common, max_senders))
        if common:
            searches.append((text, 0, _MIN_SENDERS))
    wanted = {text.contexts.item(place): text.positions.item(place) for text, place, _ in searches}
    senders = _senders_of(state, wanted)
    for text, place, limit in searches:
        for request in senders.get(text.contexts.item(place), [])[:limit]:
            if shared := _shared_length(state, request, text):
                text.note_sender(request, text.positions.item(shared - 1))


def _senders_of(state: CheckerState, wanted: dict[int, int]) -> dict[int, list[int]]:
    """The requests that had each context id, with one of every tenant first. `wanted` has each id's position."""
    positions = np.unique(list(wanted.values()))
    senders: dict[int, list[int]] = defaultdict(list)
    for number, sequence in state.sequences.items():
        length = sequence.result.length
        contexts = sequence.contexts(0, length)[positions[: positions.searchsorted(length)]]
        for context in wanted.keys() & contexts.tolist():
            senders[context].append(number)
    return {context: _round_robin_by_tenant(state, requests) for context, requests in senders.items()}


def _round_robin_by_tenant(state: CheckerState, requests: list[int]) -> list[int]:
    seen: Counter[str | None] = Counter()
    turns = {}
    for request in requests:
        tenant = state.results.requests[request].info.get("tenant")
        turns[request] = seen[tenant]
        seen[tenant] += 1
    return sorted(requests, key=turns.__getitem__)


def _search_pools(state: CheckerState, texts: Sequence[ExposedText]) -> None:
    """A request whose tokens are forgotten may still have its own copy of the KV in a pool."""
    forgotten = np.ones(state.highest_request + 1, np.bool_)
    forgotten[[0, *state.sequences]] = False
    wanted = np.unique(np.concatenate([text.contexts for text in texts]))
    for pool in state.pools.values():
        slots = np.flatnonzero(forgotten[pool.writer.clip(0)])
        contexts = pool.context[slots]
        slots = slots[wanted[wanted.searchsorted(contexts).clip(max=len(wanted) - 1)] == contexts]
        slots = slots[np.argsort(pool.context[slots], kind="stable")]
        contexts = pool.context[slots]
        for text in texts if len(slots) else ():
            starts = contexts.searchsorted(text.contexts)
            stops = contexts.searchsorted(text.contexts, "right").clip(max=starts + _MIN_SENDERS)
            found = starts < stops
            writers = pool.writer[slots[expand(np.column_stack([starts, stops])[found])]]
            positions = text.positions[found].repeat((stops - starts)[found])
            requests, lasts = np.unique(writers[::-1], return_index=True)
            for request, position in zip(requests.tolist(), positions[::-1][lasts].tolist(), strict=True):
                text.note_sender(request, position)
