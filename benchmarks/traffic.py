"""An hour of chat traffic: made up, or read from a trace in Mooncake's format."""

import itertools
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np

BLOCK = 512  # tokens that one prefix id stands for
_REQUESTS, _SECONDS = 12_000, 3600


class Arrival(NamedTuple):
    seconds: float
    prompt: int
    answer: int
    blocks: list[int]


def read(path: Path) -> list[Arrival]:
    lines = map(json.loads, path.read_text().splitlines())
    return [
        Arrival(each["timestamp"] / 1000, each["input_length"], each["output_length"], each["hash_ids"])
        for each in lines
    ]


def made_up(tokens: int) -> list[Arrival]:
    """Long-tailed prompts, half of which continue a recent conversation. 149 million tokens fill an hour."""
    chance, fresh = np.random.default_rng(0), itertools.count(1)
    arrivals: list[Arrival] = []
    while tokens > 0:
        prompt = int(np.clip(chance.lognormal(8.85, 1.07), 600, 128_000))
        answer = int(np.clip(chance.normal(340, 200), 2, 2000))
        known = [0]
        if arrivals and chance.random() < 0.5:
            known = arrivals[-1 - int(chance.integers(min(len(arrivals), 300)))].blocks[:-1]
        blocks = list(itertools.islice(itertools.chain(known[: prompt // BLOCK], fresh), -(-prompt // BLOCK)))
        arrivals.append(Arrival(len(arrivals) * _SECONDS / _REQUESTS, prompt, answer, blocks))
        tokens -= prompt + answer
    return arrivals


def repeated(arrivals: list[Arrival], times: int) -> list[Arrival]:
    """Each time with other conversations."""
    seconds, blocks = arrivals[-1].seconds, max(max(each.blocks) for each in arrivals) + 1
    return [
        each._replace(seconds=each.seconds + turn * seconds, blocks=[block + turn * blocks for block in each.blocks])
        for turn in range(times)
        for each in arrivals
    ]


def lengthened(arrival: Arrival, prompt: int) -> Arrival:
    return arrival._replace(prompt=prompt, blocks=[2**40 + block for block in range(-(-prompt // BLOCK))])
