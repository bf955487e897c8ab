"""Prompts of an exact length, with no tokenizer at hand: short words that tokenizers keep whole, or else token ids."""

import random
from dataclasses import dataclass

from kvforensics.audit.requests import TENANTS, Prompt, PromptPiece

_COMMON = (
    "the of and to in is that for it as was with be by on not he this are or his from at which but have an had they "
    "you were their one all we can her has there been if more when will would who so no time up out them"
)
WORDS = (*_COMMON.split(), "red", "green", "blue", "black", "river", "stone", "door", "key", "gold", "north", "five")
_MARKED = range(len(_COMMON.split()), len(WORDS))
_MARKER_WORDS, _MARKER_EVERY = 4, 24
_FIRST_ID = 300  # past the special tokens and the bytes that most vocabularies start with


@dataclass(frozen=True)
class PromptBuilder:
    seed: int
    as_ids: bool = False
    added: int = 0  # tokens that the engine puts before a text

    def _marker(self, tenant: str) -> list[int]:
        """No two tenants' start alike."""
        first = _MARKED[TENANTS.index(tenant)]
        return [first, *random.Random(f"{self.seed} {tenant}").sample(_MARKED[len(TENANTS) :], _MARKER_WORDS - 1)]

    def marker(self, tenant: str) -> str:
        return " ".join(WORDS[number] for number in self._marker(tenant))

    def _numbers(self, piece: PromptPiece) -> list[int]:
        numbers = random.Random(piece.seed).choices(range(_MARKED.start), k=piece.length)
        # Not at the start, where it would give all of a tenant's prompts one prefix.
        for offset, number in enumerate(self._marker(piece.tenant), _MARKER_WORDS):
            numbers[offset::_MARKER_EVERY] = [number] * len(range(offset, piece.length, _MARKER_EVERY))
        return numbers

    def spell(self, pieces: tuple[PromptPiece, ...]) -> Prompt:
        numbers = [number for piece in pieces for number in self._numbers(piece)]
        if self.as_ids:
            return [_FIRST_ID + number for number in numbers]
        return spaced(numbers[: max(1, len(numbers) - self.added)])


def spaced(numbers: list[int]) -> str:
    return "".join(f" {WORDS[number]}" for number in numbers)
