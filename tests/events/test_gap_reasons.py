import json
import pickle
import string

import pytest

from kvforensics.events.gap_reasons import WITHHELD, GapReason, gap_info, read_gap, reason_of, redacted_sentence


def example(reason):
    fields = [field for _, field, _, _ in string.Formatter().parse(reason.value) if field]
    return reason.message(**dict.fromkeys(fields, 7741))


def test_a_gap_stores_its_code_beside_its_sentence():
    why = GapReason.HOOK_FAILED.message(method="schedule", error="KeyError")
    info = json.loads(json.dumps(gap_info(why + "; recording stopped", lost=True)))
    sentence = "the hook on schedule failed (KeyError); recording stopped"
    assert info == {"why": sentence, "reason": "hook_failed", "lost": True}
    assert read_gap(info) == sentence
    assert reason_of(pickle.loads(pickle.dumps(read_gap(info)))) is GapReason.HOOK_FAILED


@pytest.mark.parametrize("stored", [{}, {"reason": "from_a_later_release"}, {"reason": ["hook_failed"]}])
def test_a_gap_without_a_known_code_keeps_its_sentence(stored):
    assert gap_info(read_gap({"why": "our tracer restarted", **stored})) == {"why": "our tracer restarted"}


@pytest.mark.parametrize("reason", GapReason)
def test_old_and_new_captures_are_redacted_alike(reason):
    why = example(reason)
    redacted = redacted_sentence(why)
    assert redacted == redacted_sentence(str(why))
    assert redacted == redacted_sentence(redacted)
    assert "7741" not in redacted.replace(",", "")


def test_the_code_decides_and_not_what_the_sentence_quotes():
    why = GapReason.EVENT_REFUSED.message(event="write", cause="the pool 'engine raised' is unknown")
    assert redacted_sentence(why) == WITHHELD
