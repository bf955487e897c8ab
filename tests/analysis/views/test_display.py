import pytest

import kvforensics
from kvforensics.analysis.views.revelation import Revelation
from tests.scenes import A_HAS_LEFT, B, arrive, named, prefill, read
from tests.support import Page, imported, kept

HOSTILE = "<script>$x^$|\x1b[2J"


@pytest.mark.parametrize("kind", ["capture", "explanation", "scope", "revelation"])
def test_names_and_text_stay_text(tmp_path, kind):
    capture = imported(tmp_path, named(HOSTILE, f"{HOSTILE}2", HOSTILE, HOSTILE))
    (tmp_path / "log.csv").write_text(f"tenant,prompt_tokens\n{HOSTILE},9\n")
    shown = {
        "capture": lambda: capture,
        "explanation": lambda: capture.explain(HOSTILE),
        "scope": lambda: kvforensics.scope(tmp_path / "log.csv", capture),
        "revelation": lambda: Revelation("F1", HOSTILE, "yes", HOSTILE, "why", (), "checked"),
    }[kind]()
    page = Page(shown._repr_html_())
    assert "script" not in page.tags
    assert r"<script>$x^$|\x1b[2J" in page.text
    assert "\x1b" not in page.text + repr(shown)
    assert shown._repr_html_().startswith('<div class="tex2jax_ignore mathjax_ignore"')


def test_a_cell_says_what_the_terminal_says_and_counts_the_findings_that_it_leaves_out(tmp_path):
    readers = [event for each in range(25) for event in (arrive(f"r{each}", B), read(f"r{each}", 0, 4))]
    capture = imported(tmp_path, [*A_HAS_LEFT, *readers, {"event": "gap", "why": "the disk was full"}])
    for fact in ("25 responses read", "r19 read 4 tokens of a (acme)", "5 more findings", "the disk was full"):
        assert fact in Page(capture._repr_html_()).text
        assert fact in repr(capture)


def test_a_trigger_is_a_dict_that_shows_itself_in_words():
    trigger = kvforensics.trigger(kept("incident-0.5.19"))
    assert f"Trigger: {trigger['condition']}." in Page(trigger._repr_html_()).text
    assert repr(trigger).startswith("Trigger: ")


def test_an_explanation_leads_to_the_attempt_that_matters(tmp_path):
    longer = prefill("first", range(20), 30)
    events = [*A_HAS_LEFT, longer[0] | {"client_id": "b"}, *longer[1:], arrive("second", B, client_id="b")]
    assert imported(tmp_path / "clean", events).explain("b").number == 2
    capture = imported(tmp_path / "leak", [*events, read("second", 0, 4)])
    assert [capture.explain(each).number for each in ("a", "b", "c")] == [1, 3, None]
