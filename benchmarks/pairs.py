"""Comparing runs that took turns, round by round, so that the machine's changing speed cancels."""

import statistics
from collections.abc import Sequence

import numpy as np


def overhead(seconds: Sequence[float], baseline: Sequence[float]) -> str:
    """The mean excess over the same round's baseline, with a 95% bootstrap interval."""
    excess = np.array(seconds) / np.array(baseline) - 1
    means = np.random.default_rng(0).choice(excess, (10_000, len(excess))).mean(1)
    low, high = np.percentile(means, (2.5, 97.5))
    return f"{statistics.mean(excess):+.1%} ({low:+.1%} to {high:+.1%})"
