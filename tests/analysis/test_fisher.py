import math

import pytest

from kvforensics.analysis.scope.fisher import log_p_value


@pytest.mark.parametrize("total", [1, 2, 9])
def test_it_is_the_hypergeometric_tail(total):
    for affected in range(total + 1):
        for selected in range(total + 1):
            for overlap in range(max(0, affected + selected - total), min(affected, selected) + 1):
                overlaps = range(overlap, selected + 1)
                ways = sum(math.comb(affected, k) * math.comb(total - affected, selected - k) for k in overlaps)
                p_value = math.exp(log_p_value(total, affected, selected, overlap))
                assert p_value == pytest.approx(ways / math.comb(total, selected))


def test_a_tiny_p_value_does_not_underflow():
    assert log_p_value(10_000, 5_000, 5_000, 5_000) == pytest.approx(-math.log(math.comb(10_000, 5_000)))
