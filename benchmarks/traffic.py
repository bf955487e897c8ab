"""An hour of chat traffic: synthetic, or read from a trace in Mooncake's format."""

import itertools
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np

BLOCK = 512  # tokens that one prefix id stands for
_REQUESTS = 12_000
_SECONDS = 3600


class Arrival(NamedTuple):
    seconds: float
    prompt: int
    answer: int
    blocks: list[int]


def read(path: Path) -> list[Arrival]:
    lines = map(json.loads, path.read_text().splitlines())
    return [
        Arrival(line["timestamp"] / 1000, line["input_length"], line["output_length"], line["hash_ids"])
        for line in lines
    ]


def synthetic(tokens: int) -> list[Arrival]:
    """Long-tailed prompts, half of which continue a recent conversation. 149 million tokens fill an hour."""
    rng = np.random.default_rng(0)
    fresh = itertools.count(1)
    arrivals: list[Arrival] = []
    while tokens > 0:
        prompt = int(np.clip(rng.lognormal(8.85, 1.07), 600, 128_000))
        answer = int(np.clip(rng.normal(340, 200), 2, 2000))
        known = [0]
        if arrivals and rng.random() < 0.5:
            known = arrivals[-1 - int(rng.integers(min(len(arrivals), 300)))].blocks[:-1]
        blocks = list(itertools.islice(itertools.chain(known[: prompt // BLOCK], fresh), -(-prompt // BLOCK)))
        arrivals.append(Arrival(len(arrivals) * _SECONDS / _REQUESTS, prompt, answer, blocks))
        tokens -= prompt + answer
    return arrivals


def repeated(arrivals: list[Arrival], times: int) -> list[Arrival]:
    """Each time with other conversations."""
    seconds = arrivals[-1].seconds
    blocks = max(max(arrival.blocks) for arrival in arrivals) + 1
    return [
        arrival._replace(
            seconds=arrival.seconds + turn * seconds, blocks=[block + turn * blocks for block in arrival.blocks]
        )
        for turn in range(times)
        for arrival in arrivals
    ]


def lengthened(arrival: Arrival, prompt: int) -> Arrival:
    return arrival._replace(prompt=prompt, blocks=[2**40 + block for block in range(-(-prompt // BLOCK))])
