"""Fisher's exact test."""

import math

import numpy as np


def log_p_value(total: int, affected: int, selected: int, overlap: int) -> float:
    """The log probability that `selected` random requests of `total` include at least `overlap` affected ones."""
    # The hypergeometric tail. Each term follows from the one before by a ratio.
    first = _log_comb(affected, overlap) + _log_comb(total - affected, selected - overlap) - _log_comb(total, selected)
    k = np.arange(overlap, min(affected, selected), dtype=float)
    ratios = (affected - k) * (selected - k) / ((k + 1) * (total - affected - selected + k + 1))
    return first + float(np.logaddexp.reduce(np.log(ratios).cumsum(), initial=0.0))


def _log_comb(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)
