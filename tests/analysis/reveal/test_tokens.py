"""From stored tokens: which text was exposed, whether it surfaced, and how it is shown."""

import json
import random
import sys

import numpy as np
import pytest

import kvforensics
from kvforensics import BadInput
from kvforensics.events.model import Event, Kind
from tests.analysis.reveal.rig import OWN, SECRET, captured, leak, save_tokenizer, words
from tests.scenes import arrive, pool, prefill, read, write
from tests.support import ROOT

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def revealed(tmp_path):
    def revealed(events, **tokenizer):
        capture = captured(tmp_path / "capture", events, tokens=True)
        return capture.reveal("F1", save_tokenizer(tmp_path / "model", **tokenizer), tmp_path / "case")

    return revealed


def test_the_writers_positions_and_no_others(revealed):
    stale = read("b", 2, 4) | {"slots": [[8, 10], [2, 4]]}
    result = revealed([pool(), *prefill("a", SECRET, 0), arrive("b", OWN), stale])
    assert result.text == "w102 w103[…]w108 w109"
    expected = [
        {"position": at, "token": 100 + at, "text": f"w{100 + at}", "confidence": 1.0, "source": "tokens"}
        for at in (2, 3, 8, 9)
    ]
    assert result.tokens.to_dict("records") == json.loads(json.dumps(result.to_dict()))["tokens"] == expected


def test_tokens_that_the_writer_has_since_replaced(revealed):
    replaced = {"event": "tokens", "request": "a", "at": 6, "tokens": [7] * 6}
    assert revealed(leak(replaced, write("a", 30, 36, at=6))).text == words(SECRET)


def test_a_recurrent_state_exposes_all_tokens_up_to_it(revealed):
    events = [pool(page=1, recurrent=True), arrive("a", SECRET), write("a", 3, 4, at=7)]
    events += [arrive("b", OWN), read("b", 3, 4)]
    assert revealed(events).text == words(SECRET[:8])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scene", "verdict", "stretch", "why"),
    [
        ({"answer": [1, *SECRET[:4], 2, *SECRET[5:11], 3]}, "yes", SECRET[5:11], "6 of them"),
        ({"answer": [1, *SECRET[3:6], 2]}, "unknown", SECRET[3:6], "chance"),
        ({"answer": [1, 2, *SECRET[::-1]]}, "no", None, "last generated token"),
        ({"answer": SECRET[2:9], "prompt": [*OWN, *SECRET[1:10]]}, "no", None, "own prompt"),
        ({"answer": []}, "unknown", None, "last generated token"),
        ({"answer": [1, 2, 3], "after": [{"event": "gap", "why": "lost"}]}, "unknown", None, "not all on record"),
        (
            {"answer": [1, 2], "after": [{"event": "tokens", "request": "b", "at": 14, "tokens": SECRET, "step": 9}]},
            "unknown",
            None,
            "drafts",
        ),
    ],
)
def test_surfacing(revealed, scene, verdict, stretch, why):
    result = revealed(leak(**scene))
    assert (result.surfaced, result.surfaced_text) == (verdict, stretch and words(stretch))
    assert why in result.reason


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_the_stretch_is_the_longest_by_brute_force(revealed, seed):
    chance = random.Random(seed)
    secret, prompt, answer = ([first, *chance.choices((1, 2, 3), k=40)] for first in (7, 8, 9))
    stretches = (words(answer[start:stop]) for start in range(41) for stop in range(start + 1, 42))
    longest = max((each for each in stretches if each in words(secret) and each not in words(prompt)), key=len)
    assert revealed(leak(secret=secret, prompt=prompt, answer=answer)).surfaced_text == longest


def test_text_stays_text_on_a_terminal(revealed):
    hostile = "\x1b[2J\u202e\r\nF2  <script>"
    result = revealed(leak(answer=SECRET), spelled={103: hostile})
    assert hostile in result.text
    assert repr(result).count(r"\x1b[2J\u202e\r") == 2
    assert all(line.isprintable() and line.startswith("    ") for line in repr(result).split("\n")[1:])


def test_refusals(tmp_path, monkeypatch):
    model = save_tokenizer(tmp_path / "model")
    case = tmp_path / "case"
    capture = captured(tmp_path / "capture", leak(), tokens=True)
    (broken := tmp_path / "broken").mkdir()
    (broken / "tokenizer.json").write_text("{")
    for arguments, why in [
        ((capture, "F9", model), "no finding 'F9'"),
        ((captured(tmp_path / "blank", [pool(), arrive("b", OWN), read("b", 0, 4)]), "F1", model), "has no text"),
        ((captured(tmp_path / "private", leak()), "F1", model), "neither the tokens nor the KV"),
        ((capture, "F1", tmp_path / "absent"), "not a folder"),
        ((capture, "F1", tmp_path), "has no tokenizer.json"),
        ((capture, "F1", broken), "damaged"),
        ((capture, "F1", save_tokenizer(tmp_path / "small", size=105)), "token ids that"),
    ]:
        with pytest.raises(BadInput, match=why) as refusal:
            kvforensics.Capture.reveal(*arguments, case)
        assert not any(str(token) in str(refusal.value).replace(str(tmp_path), "") for token in SECRET)
    monkeypatch.setattr("tokenizers.__version__", "1.0.0")
    with pytest.raises(BadInput, match=r"before 1\.0.*\[reveal\]"):
        capture.reveal("F1", model, case)
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(BadInput, match=r"pip install .*\[reveal\]"):
        capture.reveal("F1", model, case)
    assert not case.exists()


@pytest.mark.engine
@pytest.mark.core
@pytest.mark.parametrize("folders", ["incident-0.5.19/*", "incident-0.5.19/decode", "demo-leak"])
def test_kept_captures_give_their_marker_and_say_that_it_surfaced(tmp_path, folders):
    capture = kvforensics.open(*(ROOT / "captures").glob(folders))
    result = capture.reveal("F1", SMOL, tmp_path)
    assert "The door code is 7741-ZEBRA." in result.text
    assert result.surfaced == "yes"
    assert "7741-ZEBRA" in result.surfaced_text


@pytest.mark.slow
def test_a_writer_that_never_reached_the_receiver_is_read_from_the_senders_capture(tmp_path):
    sides = [each.parent for each in (ROOT / "captures/late-write").glob("*/*.h5")]
    result = kvforensics.open(*sides).reveal("F1", save_tokenizer(tmp_path / "model", size=2000), tmp_path / "case")
    senders = (kvforensics.open(side).analysis.streams[0] for side in sides if side.name.startswith("prefill"))
    [sent] = [
        event.numbers.tolist()
        for stream in senders
        for event in stream.stored.events()
        if event.kind == Kind.TOKENS and stream.name(event.request) == "acme-1"
    ]
    assert result.text == words(sent[:54])


def test_a_ring_slot_that_the_reader_overwrites_in_the_step_that_reads_it(revealed):
    """b's table has a's slots. Its step at position 4 reads all four, and then writes the first."""
    table = {"event": "raw", "raw": Event(Kind.TABLE, 2, 1, runs=np.array([[0, 4]]))}
    step = {"event": "raw", "raw": Event(Kind.DECODE, pool=1, stop=1, step=1, numbers=np.array([2, 4, 0, 0, 77]))}
    events = [pool(ring=True), *prefill("a", SECRET[:4], 0), arrive("b", OWN[:4]), table, step]
    assert revealed(events).text == words(SECRET[:4])


def test_memory_that_another_pool_wrote(revealed):
    overlay = Event(Kind.OVERLAY, pool=2, ref=1, runs=np.array([[0, 4]]), numbers=np.array([5, 9]))
    events = [pool(), pool("other"), *prefill("a", SECRET, 0), {"event": "raw", "raw": overlay}]
    assert revealed([*events, arrive("b", OWN), read("b", 0, 4, pool="other")]).text == words(SECRET[5:9])
