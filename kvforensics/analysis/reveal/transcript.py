"""One request's tokens and context ids, as they stood at any event."""

from typing import NamedTuple

import numpy as np

from kvforensics.events.model import TOKENS_REPEATED, UNKNOWN, Event, Kind, decode_columns
from kvforensics.events.runs import Array

NO_TOKEN = -1


class _Entry(NamedTuple):
    seq: int
    at: int
    contexts: Array
    tokens: Array
    in_step: bool


class Transcript:
    def __init__(self, request: int) -> None:
        self._request = request
        self._entries: list[_Entry] = []

    def feed(self, event: Event) -> None:
        if event.kind == Kind.TOKENS and event.request == self._request:
            self._add(event, event.at, event.digests, event.numbers)
        elif event.kind == Kind.DECODE and event.ref != TOKENS_REPEATED:
            columns = decode_columns(event)
            for index in np.flatnonzero(columns[0] == self._request).tolist():
                self._add(event, int(columns[1, index]), event.digests[index : index + 1], columns[4:5, index])

    def _add(self, event: Event, at: int, contexts: Array, numbers: Array) -> None:
        # A draft past a tree's first branch is stored as -1 - token.
        tokens = np.where(numbers < 0, -1 - numbers, numbers) if len(numbers) else np.full(len(contexts), NO_TOKEN)
        self._entries.append(_Entry(event.seq, at, contexts.copy(), tokens, bool(event.step)))

    def ever(self) -> dict[int, int]:
        """The token of each context id that it had at any time."""
        return {
            context: token
            for entry in self._entries
            for context, token in zip(entry.contexts.tolist(), entry.tokens.tolist(), strict=True)
            if context != UNKNOWN
        }

    def as_of(self, seq: int | None = None) -> tuple[Array, Array]:
        """Context ids and tokens by position, after that event or in the end."""
        entries = [entry for entry in self._entries if seq is None or entry.seq <= seq]
        room = max((entry.at + len(entry.tokens) for entry in entries), default=0)
        contexts, tokens, length = np.full(room, UNKNOWN, np.uint64), np.full(room, NO_TOKEN), 0
        for entry in entries:
            contexts[length : entry.at], tokens[length : entry.at] = UNKNOWN, NO_TOKEN
            length = entry.at + len(entry.tokens)
            contexts[entry.at : length], tokens[entry.at : length] = entry.contexts, entry.tokens
        return contexts[:length], tokens[:length]

    def drafts(self, prompt_length: int) -> int:
        """How many of its last tokens a step was still to accept or reject."""
        last = self._entries[-1] if self._entries else None
        return max(len(last.tokens) - 1, 0) if last and last.in_step and last.at >= prompt_length else 0
