import pytest

from tests.pinned.transcripts import EXPECTED, PARTS, transcript
from tests.support import KEPT


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("name", KEPT)
def test_output_is_as_pinned(name, part):
    """If the change is meant, transcripts.py says how to pin the new output."""
    assert transcript(name, part).split("\n") == (EXPECTED / f"{name}.{part}.txt").read_text().split("\n")
