import pytest

from tests.pinned.transcripts import EXPECTED, PARTS, transcript
from tests.support import KEPT

QUICK = ("demo-leak", "commands")
CASES = [
    pytest.param(name, part, marks=() if (name, part) == QUICK else pytest.mark.slow) for name in KEPT for part in PARTS
]


@pytest.mark.parametrize(("name", "part"), CASES)
def test_output_is_as_pinned(name, part):
    """If the change is meant, transcripts.py says how to pin the new output."""
    assert transcript(name, part).split("\n") == (EXPECTED / f"{name}.{part}.txt").read_text().split("\n")
