"""Prompts of an exact length without a tokenizer: short words that tokenizers keep whole, or else token ids."""

import random
from dataclasses import dataclass

from kvforensics.audit.requests import TENANTS, Prompt, PromptPiece

_COMMON = (
    "the of and to in is that for it as was with be by on not he this are or his from at which but have an had they "
    "you were their one all we can her has there been if more when will would who so no time up out them"
)
WORDS = (*_COMMON.split(), "red", "green", "blue", "black", "river", "stone", "door", "key", "gold", "north", "five")
_MARKER_INDICES = range(len(_COMMON.split()), len(WORDS))  # these words occur only in markers
_MARKER_LENGTH = 4
_MARKER_PERIOD = 24
_FIRST_TOKEN_ID = 300  # past the special tokens and the bytes that most vocabularies start with
MARKED_TOKEN_ID = _FIRST_TOKEN_ID - 1  # occurs once in a prompt of ids, for the fields that name a token
_MARKED_POSITION = 3


@dataclass(frozen=True)
class PromptBuilder:
    """Each tenant's prompts repeat a marker, a few words by which its text can be recognised in another's answer."""

    seed: int
    prefers_ids: bool = False  # some of our words are several tokens
    added_tokens: int = 0  # tokens that the engine puts before a text, such as BOS

    def _marker_indices(self, tenant: str) -> list[int]:
        """Indices into WORDS. No two tenants' markers have the same first word."""
        first = _MARKER_INDICES[TENANTS.index(tenant)]
        rest = random.Random(f"{self.seed} {tenant}").sample(_MARKER_INDICES[len(TENANTS) :], _MARKER_LENGTH - 1)
        return [first, *rest]

    def marker(self, tenant: str) -> str:
        return as_text(self._marker_indices(tenant)).lstrip()

    def _word_indices(self, piece: PromptPiece) -> list[int]:
        indices = random.Random(piece.seed).choices(range(_MARKER_INDICES.start), k=piece.length)
        # Not at the very start, where it would give all of a tenant's prompts a common prefix.
        for offset, index in enumerate(self._marker_indices(piece.tenant), _MARKER_LENGTH):
            indices[offset::_MARKER_PERIOD] = [index] * len(range(offset, piece.length, _MARKER_PERIOD))
        return indices

    def build(self, pieces: tuple[PromptPiece, ...], as_ids: bool) -> Prompt:
        indices = [index for piece in pieces for index in self._word_indices(piece)]
        if as_ids:
            return [MARKED_TOKEN_ID if at == _MARKED_POSITION else _FIRST_TOKEN_ID + n for at, n in enumerate(indices)]
        return as_text(indices[: max(1, len(indices) - self.added_tokens)])


def as_text(word_indices: list[int]) -> str:
    return "".join(f" {WORDS[index]}" for index in word_indices)
