"""Which requests are kept from the stores after one has been stopped."""

from kvforensics.engines.sglang.guard.stopped_prefixes import MAX_PREFIXES, StoppedPrefixes


def test_a_prompt_must_share_the_whole_page_of_the_wrong_position():
    prefixes = StoppedPrefixes(page_size=4)
    prefixes.add("salt", [9, 9, 9, 9], 0)
    prefixes.add("salt", list(range(20)), 5)
    assert prefixes.is_met_by("salt", [*range(8), 99])
    assert not prefixes.is_met_by("salt", [*range(7), 99, 99])
    assert not prefixes.is_met_by("salt", list(range(7)))
    assert not prefixes.is_met_by("other salt", list(range(20)))


def test_the_prefix_that_was_met_least_recently_is_forgotten():
    prefixes = StoppedPrefixes(page_size=1)
    for token in range(MAX_PREFIXES):
        prefixes.add(None, [token], 0)
    assert prefixes.is_met_by(None, [0])
    prefixes.add(None, [MAX_PREFIXES], 0)
    assert [prefixes.is_met_by(None, [token]) for token in (0, 1, 2, MAX_PREFIXES)] == [True, False, True, True]
