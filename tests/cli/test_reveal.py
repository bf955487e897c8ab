import json

import pytest

from kvforensics.cli.main import main
from tests.analysis.reveal.rig import SECRET, captured, leak, save_tokenizer, words
from tests.scenes import read


@pytest.fixture
def explain(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_tokenizer(tmp_path / "model")

    def explain(*arguments, tokens=True, events=None):
        captured(tmp_path / "capture", events or leak(), tokens=tokens)
        return main(["explain", "b", *map(str, tmp_path.glob("capture/**/*.h5")), *arguments])

    return explain


def test_no_text_without_the_flag(explain, capsys, tmp_path):
    assert explain("--json") == 1
    assert words(SECRET[:1]) not in capsys.readouterr().out
    assert not (tmp_path / "case").exists()


def test_the_text_follows_the_story_and_is_logged(explain, capsys, tmp_path):
    assert explain("--reveal", "--model", "model") == 1
    printed = capsys.readouterr().out
    assert printed.startswith("READ-ANOTHER")
    assert f"| {words(SECRET)}\n" in printed
    assert json.loads((tmp_path / "case/reveals.jsonl").read_text())["finding"] == "F1"


def test_a_finding_with_no_text_does_not_hide_the_others(explain, capsys):
    assert explain("--reveal", "--model", "model", "--json", events=[*leak(), read("b", 60, 61)]) == 1
    printed = json.loads(capsys.readouterr().out)
    assert [each["text"] for each in printed["revealed"]] == [words(SECRET)]
    assert "F2 has no text" in printed["not_revealed"]["F2"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--reveal"], "add --model"),
        (["--model", "model"], "add --reveal"),
        (["--reveal", "--model=model"], "--tokens"),
    ],
)
def test_refusals(explain, capsys, arguments, message):
    assert explain(*arguments, tokens=False) == 2
    assert message in capsys.readouterr().err
