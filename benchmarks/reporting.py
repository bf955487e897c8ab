"""Formatting the benchmarks' results."""

from collections.abc import Sequence

import numpy as np


def print_table(rows: list[dict[str, str]]) -> None:
    """As Markdown, to paste into the docs."""
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(list(row.values()) for row in rows)]
    print("", *(f"| {' | '.join(line)} |" for line in lines), "", sep="\n", flush=True)


def overhead(seconds: Sequence[float], baseline: Sequence[float]) -> str:
    """The mean excess, with a 95% bootstrap interval. Rounds are paired, to cancel the machine's changing speed."""
    excess = np.array(seconds) / np.array(baseline) - 1
    means = np.random.default_rng(0).choice(excess, (10_000, len(excess))).mean(1)
    low, high = np.percentile(means, (2.5, 97.5))
    return f"{excess.mean():+.1%} ({low:+.1%} to {high:+.1%})"
