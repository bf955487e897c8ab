"""Exact one-sided tests, for samples too small for approximations."""

import math
from collections import Counter
from collections.abc import Sequence

ALPHA = 0.005
MIN_PAIRS = math.ceil(-math.log2(ALPHA))  # with fewer, no paired test can reach ALPHA


def signed_rank_p(differences: Sequence[float]) -> float:
    """Wilcoxon's test that the differences lie above zero. With differences of 1 and -1, it is the sign test."""
    nonzero = [each for each in differences if each]
    sizes = sorted(map(abs, nonzero))
    # Twice the mean rank among equals, which is a whole number.
    ranks = [2 * sizes.index(abs(each)) + sizes.count(abs(each)) + 1 for each in nonzero]
    observed = sum(rank for rank, difference in zip(ranks, nonzero, strict=True) if difference > 0)
    ways = Counter({0: 1})
    for rank in ranks:
        ways += Counter({total + rank: count for total, count in ways.items()})
    return sum(count for total, count in ways.items() if total >= observed) / (1 << len(ranks))


def fisher_p(hits: int, probes: int, control_hits: int, controls: int) -> float:
    """Fisher's test that probes hit more often than controls."""
    all_hits = hits + control_hits
    ways = sum(math.comb(probes, k) * math.comb(controls, all_hits - k) for k in range(hits, all_hits + 1))
    return ways / math.comb(probes + controls, all_hits)
