import json
import sys

import pytest

from tests.support import ROOT, run


@pytest.mark.slow
@pytest.mark.parametrize("harm", ["accident", "events", "data"])
def test_a_harmed_capture_is_refused_or_analysed_within_the_caps(harm):
    result = run(sys.executable, "-m", "tests.untrusted.fuzz", harm, 0, 120, cwd=ROOT)
    assert (result.returncode, result.stderr) == (0, "")
    outcomes = json.loads(result.stdout)
    assert min(outcomes["refused"], outcomes["analysed"]) >= 10
