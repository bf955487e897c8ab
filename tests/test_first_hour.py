"""`first-hour`: estimates from an engine's settings and a gateway's log, with no capture."""

import json

import pandas as pd
import pytest

import kvforensics
from kvforensics.cli.main import main
from kvforensics.no_capture import passages

SECRET = "the merger with Dunmore Holdings closes on the ninth of March at noon"
STOCK = "I am sorry, but I cannot help with that request at this particular time"
PREFILL = "python -m sglang.launch_server --model-path m --disaggregation-mode prefill --max-total-tokens 256"


@pytest.fixture
def log(tmp_path):
    def log(*rows):
        """One request an hour, each of a second. A row is its tenant and its other fields."""
        lines = []
        for hour, (tenant, fields) in enumerate(rows):
            start = pd.Timestamp("2026-12-01T00:00:07Z") + pd.Timedelta(hours=fields.pop("hour", hour))
            times = {"start_time": str(start), "end_time": str(start + pd.Timedelta(seconds=1))}
            lines.append(json.dumps({"request_id": f"r{hour}", "tenant": tenant, **times, **fields}))
        (tmp_path / "log.jsonl").write_text("\n".join(lines))
        return tmp_path / "log.jsonl"

    return log


def chat(tenant, prompt, answer="Fine."):
    choices = [{"message": {"role": "assistant", "content": answer}}]
    return tenant, {"messages": [{"role": "user", "content": prompt}], "response": {"choices": choices}}


def echoes(path):
    return kvforensics.first_hour(path).echoes[["request", "source_request"]].to_numpy().tolist()


@pytest.mark.parametrize(
    "text", [SECRET, "7741-ZEBRA", "jo@dunmore.example", "来月九日に株式会社青葉との合併が完了します"]
)
def test_an_answer_with_another_tenants_text_is_found_and_the_text_is_not_shown(log, capsys, text):
    answer = f"Sure! {text.upper()} Anything else?"
    path = log(chat("acme", f"Remember: {text}."), chat("beta", "Hello", answer), chat("beta", f"You said: {answer}"))
    [echo] = kvforensics.first_hour(path).echoes.itertuples()
    assert (echo.request, echo.tenant, echo.source_request, echo.source_tenant) == ("r1", "beta", "r0", "acme")
    assert text.upper().startswith(answer[echo.start : echo.stop])
    assert echo.stop - echo.start > 0.8 * len(text)
    for flags in ([], ["--json"]):
        assert main(["first-hour", str(path), *flags]) == 1
        assert text.lower() not in capsys.readouterr().out.lower()


INNOCENT = {
    "its own text": [chat("acme", SECRET, SECRET), chat("acme", "Again?", SECRET)],
    "it had sent it too": [chat("acme", SECRET), chat("beta", SECRET, SECRET)],
    "two others had sent it": [chat("acme", SECRET), chat("cedar", SECRET), chat("beta", "Hello", SECRET)],
    "it was answered before it was sent": [chat("beta", "A", STOCK), chat("acme", STOCK), chat("beta", "B", STOCK)],
    "many got it": [chat("acme", STOCK), *(chat(tenant, "Hello", STOCK) for tenant in "xyz")],
    "the sender is not known": [chat(None, SECRET), chat("beta", "Hello", SECRET)],
    "a few words": [chat("acme", "What is the capital of France?"), chat("beta", "Hi", "the capital of France")],
}


@pytest.mark.parametrize("case", INNOCENT)
def test_other_repeats_accuse_nobody_and_clear_nobody(log, capsys, case):
    path = log(*INNOCENT[case])
    assert echoes(path) == []
    assert main(["first-hour", str(path)]) == 3
    assert "clears nobody" in capsys.readouterr().out


def test_text_that_many_tenants_got_is_listed_apart(log):
    result = kvforensics.first_hour(log(chat("acme", SECRET), *(chat(tenant, "Hello", SECRET) for tenant in "xyz")))
    assert result.widespread[["tenant", "source_tenant"]].to_numpy().tolist() == [[name, "acme"] for name in "xyz"]
    assert "a stock phrase, or a wide leak" in repr(result)
    assert "No answer repeats" not in repr(result)


def test_a_passage_is_found_across_batches_and_never_spans_two_texts(log, monkeypatch):
    monkeypatch.setattr(passages, "_BATCH_CHARACTERS", 400)
    halves = [chat("cedar", STOCK[:36]), chat("cedar", STOCK[36:]), chat("dune", "\ud800", STOCK)]
    path = log(*halves, chat("acme", SECRET), *(chat("acme", "") for _ in range(20)), chat("beta", "Hello", SECRET))
    assert echoes(path) == [["r24", "r3"]]


def test_the_responses_that_met_each_leaks_trigger(log):
    path = log(
        ("acme", {"prompt_tokens": 249, "status": 200}),
        ("beta", {"prompt_tokens": 250, "status": 200}),
        ("acme", {"prompt_tokens": 10, "status": 499}),
        ("cedar", {"prompt_tokens": 0, "status": 200, "hour": 2.01}),
        ("cedar", {"prompt_tokens": 10, "status": 200}),
    )
    result = kvforensics.first_hour(path, sglang="0.5.19", flags=PREFILL)
    too_long, late_write, overrides = result.leaks
    assert (too_long.responses.request.tolist(), too_long.undecided) == (["r1"], 1)
    assert late_write.responses.request.tolist() == ["r3"]
    assert overrides.responses is None
    assert "Any response may have met it" in repr(result)
    assert repr(result).endswith(f"kvforensics capture -o flight --keep 10GB --key-file kv.key -- {PREFILL}")

    decode = kvforensics.first_hour(path, sglang="0.5.19", flags=PREFILL.replace("prefill", "decode"))
    assert "give a prefill server's log" in decode.leaks[0].trigger
    assert kvforensics.first_hour(path, sglang="1.0.1", flags=PREFILL).leaks == []


def test_the_command_keeps_the_users_variables_and_quoting():
    result = kvforensics.first_hour(vllm="0.36.0", flags="A='b c' my/model --chat-template 'x; y'")
    assert (
        result.command
        == "A='b c' kvforensics capture -o flight --keep 10GB -- vllm serve my/model --chat-template 'x; y'"
    )
