"""One request's tokens and context ids, as they stood at any event."""

from typing import NamedTuple

import numpy as np

from kvforensics.events.model import TOKENS_REPEATED, UNKNOWN, Event, Kind, decode_columns
from kvforensics.events.runs import Array

NO_TOKEN = -1


class _TokenUpdate(NamedTuple):
    seq: int
    start: int
    contexts: Array
    tokens: Array
    in_step: bool


class Transcript:
    def __init__(self, request: int) -> None:
        self._request = request
        self._updates: list[_TokenUpdate] = []

    def feed(self, event: Event) -> None:
        if event.kind == Kind.TOKENS and event.request == self._request:
            self._add(event, event.at, event.digests, event.numbers)
        elif event.kind == Kind.DECODE and event.ref != TOKENS_REPEATED:
            columns = decode_columns(event)
            for index in np.flatnonzero(columns[0] == self._request).tolist():
                self._add(event, int(columns[1, index]), event.digests[index : index + 1], columns[4:5, index])

    def _add(self, event: Event, start: int, contexts: Array, numbers: Array) -> None:
        # A draft past a tree's first branch is stored as -1 - token.
        tokens = np.where(numbers < 0, -1 - numbers, numbers) if len(numbers) else np.full(len(contexts), NO_TOKEN)
        self._updates.append(_TokenUpdate(event.seq, start, contexts.copy(), tokens, bool(event.step)))

    def tokens_by_context(self) -> dict[int, int]:
        """The token for each context id, including tokens that were later replaced."""
        return {
            context: token
            for update in self._updates
            for context, token in zip(update.contexts.tolist(), update.tokens.tolist(), strict=True)
            if context != UNKNOWN
        }

    def as_of(self, seq: int | None = None) -> tuple[Array, Array]:
        """Context ids and tokens by position, after that event or in the end."""
        updates = [update for update in self._updates if seq is None or update.seq <= seq]
        size = max((update.start + len(update.tokens) for update in updates), default=0)
        contexts = np.full(size, UNKNOWN, np.uint64)
        tokens = np.full(size, NO_TOKEN)
        length = 0
        for update in updates:
            contexts[length : update.start] = UNKNOWN
            tokens[length : update.start] = NO_TOKEN
            length = update.start + len(update.tokens)
            contexts[update.start : length] = update.contexts
            tokens[update.start : length] = update.tokens
        return contexts[:length], tokens[:length]

    def pending_drafts(self, prompt_length: int) -> int:
        """How many of its last tokens are speculative drafts that no step has yet accepted or rejected."""
        last = self._updates[-1] if self._updates else None
        return max(len(last.tokens) - 1, 0) if last and last.in_step and last.start >= prompt_length else 0
