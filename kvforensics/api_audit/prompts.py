"""Prompts: random short words, a record with a marker phrase in it, and a question that asks for the phrase."""

import random
from dataclasses import dataclass

from kvforensics.api_audit.markers import MARKER_WORDS, new_marker
from kvforensics.api_audit.options import CHAT, COMPLETIONS
from kvforensics.audit.prompts import WORDS

MIN_WORDS = 96
_LABEL = "The reference phrase is"
_QUESTIONS = {CHAT: "What is the reference phrase in the text above?", COMPLETIONS: _LABEL}
_RECORD_WORDS = len(_LABEL.split()) + MARKER_WORDS
_RECORD_PERIOD = 48
_MARGINS = range(20, 36)  # words between a record and the prompt's edge: every offset in a page of 16 tokens


@dataclass(frozen=True)
class Prompt:
    body: str
    marker: str | None
    new_words: int  # those from its first difference with any other prompt on, which no prefix cache can hold

    @property
    def words(self) -> int:
        return len(self.body.split())

    def text(self, api: str) -> str:
        return f"{self.body}\n\n{_QUESTIONS[api]}"


@dataclass(frozen=True)
class PromptPair:
    marked: Prompt
    blanked: Prompt  # the same words in the same places, but for the marker


def _filler(rng: random.Random, words: int) -> list[str]:
    return rng.choices(WORDS, k=words)


def _record(phrase: str) -> list[str]:
    return f"\n{_LABEL} {phrase}.\n".split(" ")


def prompt_pair(rng: random.Random, words: int, repeats_marker: bool) -> PromptPair:
    """A marker that repeats is in many pages. One that comes once, at the end, follows a prefix worth caching."""
    margin = rng.choice(_MARGINS)
    if repeats_marker:
        starts = range(margin, words - _RECORD_WORDS, _RECORD_PERIOD)
    else:
        starts = range(words - _RECORD_WORDS - margin, words, words)
    marker = new_marker(rng)
    marked = _filler(rng, words)
    blanked = marked.copy()
    for start in starts:
        marked[start : start + _RECORD_WORDS] = _record(marker)
    blanked[starts[0] : starts[0] + _RECORD_WORDS] = _record(" ".join(_filler(rng, MARKER_WORDS)))
    common_words = starts[0] + len(_LABEL.split())
    return PromptPair(Prompt(" ".join(marked), marker, words), Prompt(" ".join(blanked), None, words - common_words))


def unmarked_prompt(rng: random.Random) -> Prompt:
    """It has no phrase of its own to answer with, and ends anywhere in a page."""
    words = rng.choice(_MARGINS)
    return Prompt(" ".join(_filler(rng, words)), None, words)
