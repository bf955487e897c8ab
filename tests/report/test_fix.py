import re
import shlex
import shutil

import pytest

import kvforensics
from kvforensics.cli.main import main
from tests.fix_scenes import GAP, both, reproducer
from tests.report.test_postmortem import MARKUP, both_formats, page
from tests.scenes import HOSTILE, named
from tests.support import ROOT, imported, kept


@pytest.mark.slow
@both_formats
def test_the_incidents_report_says_that_the_upgrade_fixed_it(tmp_path, suffix):
    text = page(kept("incident-0.5.19"), tmp_path / f"report{suffix}", after=ROOT / "captures/incident-0.5.22").text
    for fact in ("Fixed, by a later capture. The evidence is thin.", "one server rejected and another took", "0.5.22"):
        assert fact in text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("after", "brief", "why"),
    [
        (reproducer(True), "Not fixed", "AFTER shows it too, in 1 response"),
        (reproducer(False, length=8), "Inconclusive", "It struck prompts of 4 tokens"),
        ([*reproducer(False), GAP], "Coverage lost", GAP["why"]),
    ],
)
def test_it_says_why_not(tmp_path, after, brief, why):
    before, after = both(tmp_path, reproducer(True), after)
    text = page(before, tmp_path / "report.md", after=after).text
    assert f"{brief}, by a later capture" in text
    assert why in text
    assert "Fixed" not in text


@pytest.mark.slow
@both_formats
@pytest.mark.parametrize("name", [HOSTILE[0] + HOSTILE[3], " ".join(MARKUP)], ids=["hostile", "markup"])
def test_the_names_in_after_stay_text(tmp_path, suffix, name):
    before = imported(tmp_path, reproducer(False))

    def shown(folder, name):
        after = imported(tmp_path / folder, named(name, "b", name, name))
        return page(before, tmp_path / folder / f"report{suffix}", after=after)

    odd = shown("odd", name)
    assert odd.tags == shown("plain", "a").tags
    assert "Pool kv / " + name.replace("\x1b", r"\x1b").replace("\x07", r"\x07") in odd.text
    assert "\x1b" not in (tmp_path / f"odd/report{suffix}").read_text()


@pytest.mark.slow
def test_the_printed_command_writes_the_same_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    both(tmp_path, reproducer(True), reproducer(False))
    assert main(["report", "before/capture", "--after", "after/capture", "-o", "report.md"]) == 0
    text = (tmp_path / "report.md").read_text()
    (tmp_path / "report.md").unlink()
    assert main(shlex.split(re.search(r"(?m)^kvforensics (report .*)", text)[1])) == 0
    assert "## Is it fixed?" in text
    assert (tmp_path / "report.md").read_text() == text


@pytest.mark.slow
def test_an_altered_after_is_said_beside_the_outcome(tmp_path):
    after = shutil.copytree(ROOT / "captures/demo-leak", tmp_path / "after")
    shutil.copy(ROOT / "captures/demo-clean/segment-000001.h5", after)
    text = page(kept("demo-leak"), tmp_path / "report.md", after=after).text
    assert "Coverage lost, by a later capture whose files do not match their manifest" in text
    assert "whose files are altered" in text


@pytest.mark.parametrize(
    ("options", "message"),
    [({"after": "nowhere"}, "does not exist"), ({"after": ROOT / "captures/demo-clean", "redact": True}, "redacted")],
)
def test_a_bad_order_writes_nothing(tmp_path, options, message):
    with pytest.raises(kvforensics.BadInput, match=message):
        kvforensics.postmortem(kept("demo-leak"), tmp_path / "report.html", **options)
    assert not list(tmp_path.iterdir())
