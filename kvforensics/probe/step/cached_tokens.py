"""The tokens of a prefix-cache hit never reach the model, so they are taken from the scheduler."""

import time

import numpy as np

from kvforensics.events import raw_step
from kvforensics.events.model import Kind
from kvforensics.events.raw_step import Section
from kvforensics.events.runs import Array
from kvforensics.events.wire import RESULTS_HEADER_BYTES, arrays_record
from kvforensics.probe.step.inputs import TokenIdsOf
from kvforensics.probe.transport.source import EventSource


def seq_lens(section: Section, record: bytes) -> Array:
    """From a step's results record, by batch row; 0 for a request that computed no token."""
    results = np.frombuffer(record, np.int64, offset=RESULTS_HEADER_BYTES)
    query_start_loc = section.query_start_loc(results)
    has_tokens = query_start_loc[1:] > query_start_loc[:-1]
    return np.where(has_tokens, section.columns(results)[raw_step.STOPS], 0)


class CachedTokens:
    def __init__(self, source: EventSource) -> None:
        self._source = source
        self._num_sent: dict[int, int] = {}  # by request, as of its last step that was not a plain decode

    def forget(self, request: int) -> None:
        self._num_sent.pop(request, None)

    def forget_all(self) -> None:
        self._num_sent.clear()

    def send(
        self,
        step: int,
        requests: list[int],
        token_ids_of: TokenIdsOf,
        section: Section,
        results: Array,
        previous_lens: Array,
    ) -> None:
        """Send the tokens that lie between each request's `previous_lens`, if not 0, and its first of this step."""
        positions = section.positions(results)
        if not len(positions):
            return
        query_start_loc = section.query_start_loc(results)
        query_lens = query_start_loc[1:] - query_start_loc[:-1]
        starts = positions.take(query_start_loc[:-1], mode="clip")
        is_plain_decode = (starts == previous_lens) & (query_lens == 1) & (starts > 0)
        for row in (~is_plain_decode & (query_lens > 0)).nonzero()[0].tolist():
            request = requests[row]
            start = int(starts[row])
            num_sent = int(previous_lens[row]) or self._num_sent.get(request, 0)
            if num_sent < start and len(tokens := token_ids_of(row, num_sent, start)):
                record = arrays_record(Kind.TOKENS, request, 0, num_sent, step, time.time(), 1, (), tokens)
                self._source.emit_record(record)
            self._num_sent[request] = start + int(query_lens[row])
