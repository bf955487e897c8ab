"""What must hold for the table of causes, whatever is added to it."""

from kvforensics.check.causes import CAUSES, CAUSES_BY_CODE

STORED = (
    *("stale-pointer", "unfilled-page", "late-write", "stray-write", "shared-write"),
    *("bad-transfer", "double-allocation", "cache-key", "unknown"),
)


def test_codes_are_distinct_and_mean_what_they_do_in_stored_checkpoints():
    assert len(CAUSES_BY_CODE) == len(CAUSES)
    assert tuple(CAUSES_BY_CODE[code].name for code in range(len(STORED))) == STORED


def test_no_two_rules_have_the_same_priority():
    priorities = [priority for cause in CAUSES.values() for priority in cause.rules]
    assert len(set(priorities)) == len(priorities)
