import pytest

import kvforensics
from tests.support import ROOT

PATH = ROOT / "captures/demo-leak"
CALLS = {
    "open": lambda: kvforensics.open([PATH]),
    "postmortem": lambda: kvforensics.postmortem(PATH, "report.md"),
    "export_tenant": lambda: kvforensics.export_tenant(PATH, "acme", "acme.md"),
    "export_redacted": lambda: kvforensics.export_redacted(PATH, "copy"),
    "trigger": lambda: kvforensics.trigger(PATH),
    "scope": lambda: kvforensics.scope("log.csv", PATH),
    "timeline": lambda: kvforensics.timeline(PATH),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_path_in_the_wrong_place_is_answered_with_how_to_open_it(name):
    with pytest.raises(kvforensics.BadInput, match=r"kvforensics\.open\("):
        CALLS[name]()


@pytest.mark.parametrize("slot", ["a", None, -1, 10**9])
def test_a_slot_that_the_pool_lacks(slot):
    with pytest.raises(kvforensics.BadInput, match="has slots 0 to"):
        kvforensics.open(PATH).slot_history(slot)
