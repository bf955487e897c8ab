"""From the prompts in a gateway's log, for a capture with no tokens and no KV."""

import json

import pytest
import tokenizers

import kvforensics
from kvforensics import BadInput
from tests.analysis.reveal.rig import SECRET, captured, leak, save_tokenizer, words

TEMPLATE = "{{ bos_token }} {% for each in messages %}{{ each.content }} {% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}w111{% endif %}"


@pytest.fixture
def revealed(tmp_path):
    model = save_tokenizer(tmp_path / "model")
    tokenizer = tokenizers.Tokenizer.from_file(str(model / "tokenizer.json"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(model / "tokenizer.json"))
    (model / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE, "bos_token": "w100"}))
    captured(tmp_path / "capture", leak())

    def revealed(*rows):
        (tmp_path / "log").write_text(
            "\n".join(json.dumps({"request_id": "a", "tenant": "acme"} | row) for row in rows)
        )
        return kvforensics.open(tmp_path / "capture", tenants=tmp_path / "log").reveal("F1", model, tmp_path / "case")

    return revealed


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


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"prompt": words(SECRET[1:])}], "has 11 tokens, and the engine's had 12"),
        ([{"prompt": words(SECRET)}, {"prompt": words(range(12))}], "several prompts with the id 'a'"),
        ([{"request_id": "c", "prompt": words(SECRET)}], "a gateway's log that has the prompts"),
        ([{"messages": {}}], "a gateway's log that has the prompts"),
    ],
)
def test_a_prompt_that_may_not_be_the_engines_is_refused(revealed, tmp_path, rows, message):
    with pytest.raises(BadInput, match=message):
        revealed(*rows)
    assert not (tmp_path / "case").exists()
