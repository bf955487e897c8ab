"""From the prompts in a gateway's log, for a capture with no tokens and no KV."""

import json

import pytest
import tokenizers

import kvforensics
from kvforensics import BadInput
from tests.analysis.reveal.rig import OWN, SECRET, captured, leak, save_tokenizer, words
from tests.scenes import end, prefill

NOON = 1_800_014_407
TEMPLATE = "{{ bos_token }} {% for each in messages %}{{ each.content }} {% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}w111{% endif %}"


@pytest.fixture
def revealed(tmp_path):
    model = save_tokenizer(tmp_path / "model")
    tokenizer = tokenizers.Tokenizer.from_file(str(model / "tokenizer.json"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(model / "tokenizer.json"))
    (model / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE, "bos_token": "w100"}))

    def revealed(*rows, events=()):
        captured(tmp_path / "capture", [each | {"t": NOON} for each in leak(*events)])
        (tmp_path / "log").write_text(
            "\n".join(json.dumps({"request_id": "a", "tenant": "acme"} | row) for row in rows)
        )
        return kvforensics.open(tmp_path / "capture", tenants=tmp_path / "log").reveal("F1", model, tmp_path / "case")

    return revealed


def at(hours):
    return {"start_time": NOON + 3600 * hours, "duration_s": 1}


CHAT = [{"role": "user", "content": [{"type": "text", "text": words(SECRET[1:-1])}]}]


@pytest.mark.parametrize(
    "row",
    [{"prompt": words(SECRET)}, {"messages": CHAT}, {"request_body": json.dumps({"model": "m", "messages": CHAT})}],
    ids=["a completion", "a chat", "a request's body"],
)
def test_the_text_comes_from_the_writers_row(revealed, tmp_path, row):
    result = revealed(row, {"request_id": "b", "prompt": words(range(12))})
    assert (result.text, set(result.tokens.source)) == (words(SECRET), {"log"})
    assert json.loads((tmp_path / "case/reveals.jsonl").read_text())["tokens"] == len(SECRET)
    assert result.checked.startswith("The capture confirms its id and its length of 12 tokens. It cannot confirm the")
    assert result.checked in repr(result)
    assert result.tokens.confidence.max() < 1


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"prompt": words(SECRET[1:])}], "has 11 tokens, and the engine's had 12"),
        ([{"prompt": words(SECRET)}, {"prompt": words(range(12))}], "several prompts with the id 'a'"),
        ([{"request_id": "c", "prompt": words(SECRET)}], "a gateway's log that has the prompts"),
        ([{"prompt": words(SECRET), "tenant": "beta"}], "of another time or tenant"),
        ([{"prompt": words(SECRET), **at(-3)}], "of another time or tenant"),
        ([{"messages": {}}], "a gateway's log that has the prompts"),
    ],
)
def test_a_prompt_that_may_not_be_the_engines_is_refused(revealed, tmp_path, rows, message):
    with pytest.raises(BadInput, match=message):
        revealed(*rows)
    assert not (tmp_path / "case").exists()


def test_a_reused_id_is_told_apart_by_its_time_and_its_tenant(revealed):
    other = {"prompt": words(range(12))}
    result = revealed(other | at(-3), other | at(0) | {"tenant": "beta"}, {"prompt": words(SECRET), **at(0)})
    assert result.text == words(SECRET)
    assert "its id, its time of arrival and" in result.checked


def test_a_time_in_an_unknown_zone_is_not_said_to_be_checked(revealed):
    result = revealed({"prompt": words(SECRET), "start_time": "2027-01-15 21:00:07", "duration_s": 1})
    assert (result.text, "arrival" in result.checked) == (words(SECRET), False)


SHARER = [*SECRET[:8], 301, 302]
SHARER_RAN = [*prefill("c", SHARER, 100, "cedar"), end("c")]
SHARER_ROW = {"request_id": "c", "tenant": "cedar", "prompt": words(SHARER)}


def test_a_prefix_that_another_request_shares_is_confirmed(revealed):
    result = revealed({"prompt": words(SECRET)}, SHARER_ROW, events=SHARER_RAN)
    assert result.text == words(SECRET)
    assert "another request in the log began with the same 8 tokens" in result.checked


@pytest.mark.parametrize("logged", [[*SECRET[:5], 7, *SECRET[6:]], [*SHARER[:9], *SECRET[9:]]], ids=["less", "more"])
def test_a_text_of_the_right_length_that_shares_another_prefix_than_the_capture_shows_is_refused(revealed, logged):
    with pytest.raises(BadInput, match=r"'a' and 'c' begin with [59] equal tokens, which the capture contradicts"):
        revealed({"prompt": words(logged)}, SHARER_ROW, events=SHARER_RAN)


def test_a_row_that_may_be_of_another_request_with_that_id_is_refused(revealed):
    arrival, *rest = prefill("again", list(range(12)), 100, "acme")
    with pytest.raises(BadInput, match="different prompts of one length with the id 'a'"):
        revealed({"prompt": words(range(12))}, events=[arrival | {"client_id": "a"}, *rest, end("again")])


@pytest.mark.parametrize(
    ("prompt", "answer", "surfaced"),
    [(OWN, SECRET[2:7], "yes"), (OWN, [1, 2, 3, 4, 5], "unknown"), (SECRET, SECRET[2:7], "unknown")],
    ids=["repeated", "not repeated", "in its own prompt"],
)
def test_the_readers_answer_in_the_log_can_show_that_it_surfaced_but_not_that_it_did_not(
    revealed, prompt, answer, surfaced
):
    reader = {"request_id": "b", "tenant": "beta", "prompt": words(prompt), "response": words(answer)}
    result = revealed({"prompt": words(SECRET)}, reader)
    assert (result.surfaced, result.surfaced_text) == (surfaced, words(answer) if surfaced == "yes" else None)
