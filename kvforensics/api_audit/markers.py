"""Marker phrases, and finding them in a response. Each prompt has its own, so a match names the request it is from."""

import random
import re
from collections.abc import Iterable
from dataclasses import dataclass

# 256 nouns, which most tokenizers keep whole and even a small model can repeat.
_NOUNS = """
anchor apple arrow attic autumn bacon badge balloon bamboo banana barn barrel basket beach bean bear bell bench
bicycle blanket boat bone boot bottle bowl brick bridge brush bubble bucket butter button cabbage cabin cable cactus
cake camel camera candle canvas canyon carpet carrot castle cattle cave cedar chain chair chalk cheese cherry chicken
cinnamon circle clay cliff clock cloud coal coat coffee coin comet cookie copper coral corn cottage cotton crab cream
crown crystal curtain cushion deer desert desk diamond dolphin dragon drum duck eagle elbow elephant engine envelope
fabric feather fence finger flag flame flour flower forest fork fossil fountain fox frog garden garlic ginger glacier
glass goat grape grass guitar hammer harbor helmet hill honey hook horse hotel ink iron island ivory jacket jar jelly
jungle kitchen ladder lake lamp leaf leather lemon lettuce lion lizard magnet mango maple marble meadow milk mirror
monkey moon moss mountain mouse mushroom nail needle nest oak ocean olive onion orange oven owl oyster paint palace
paper peanut pearl pencil pepper piano pillow pilot pine pipe pizza planet plate pocket pond potato pumpkin puzzle
rabbit radio rain ribbon rice robot rocket roof rope rubber saddle sail salad salmon sand shadow shark sheep shelf
shell shirt shoe silk silver snake snow soap soup spider sponge spoon squirrel stamp steam steel storm stove straw
sugar summer sword temple tent thunder ticket tiger timber toast tomato tower tractor train tunnel turtle umbrella
valley village vinegar violin volcano wagon wallet whale wheat wheel whistle window winter wolf wool yard yogurt zinc
"""
NOUNS = tuple(_NOUNS.split())
MARKER_WORDS = 6
MATCH_WORDS = 5  # 40 bits: a model that strings these nouns together does not hit on a marker by chance


@dataclass(frozen=True)
class MarkerMatch:
    marker: str
    words: int  # how many of its words came in a row


def new_marker(rng: random.Random) -> str:
    return " ".join(rng.sample(NOUNS, MARKER_WORDS))


def _longest_run(marker: str, text: str) -> int:
    words = marker.split()
    for length in range(MARKER_WORDS, MATCH_WORDS - 1, -1):
        if any(f" {' '.join(words[start : start + length])} " in text for start in range(MARKER_WORDS - length + 1)):
            return length
    return 0


def find_markers(texts: Iterable[str], markers: Iterable[str]) -> tuple[MarkerMatch, ...]:
    """Case, and punctuation or numbering between the words, are ignored."""
    normalized = "|".join(re.sub("[^a-z]+", " ", f" {text.lower()} ") for text in texts)
    return tuple(MarkerMatch(marker, words) for marker in markers if (words := _longest_run(marker, normalized)))
