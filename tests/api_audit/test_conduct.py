"""What the audit sends, by the provider's own record, and what it keeps."""

import email.utils
import json
import os
import re
import signal
import time
from itertools import pairwise

import pytest

from tests.api_audit.provider import KEYS, MODEL, STRANGER, Failure, Provider, serving


def gaps(provider):
    return [later.time - earlier.time for earlier, later in pairwise(provider.received)]


def from_request(first, failure):
    return lambda number: failure if number >= first else None


def test_nothing_is_sent_without_leave(audit):
    provider = Provider()
    run = audit(provider, authorized=False)
    assert (run.status, provider.received, run.folder.exists()) == (2, [], False)
    assert run.says("at most 180 requests and 250,000 tokens") and run.says("add --authorized")


@pytest.mark.slow
def test_the_default_budget_holds_a_whole_audit_at_the_stated_rate(audit):
    provider = Provider()
    run = audit(provider, "--prompt-words", 1200)
    assert (run.result["rounds"], run.result["stopped"]) == (12, None)
    assert (run.result["requests"], run.result["tokens"]) == (len(provider.received), provider.billed)
    assert run.says(f"about {len(provider.received)} requests") and min(gaps(provider)) >= 3 - 1e-9


def test_retries_count_as_requests(audit):
    provider = Provider(fail=lambda number: Failure(503) if number % 2 else None)
    run = audit(provider, "--max-requests", 14)
    assert (run.status, len(provider.received)) == (3, 14) and run.says("raise --max-requests")


@pytest.mark.parametrize("flags", [{}, {"counts": "none"}, {"system_prompt": 1500}])
def test_the_token_budget_is_kept(audit, flags):
    provider = Provider(fail=lambda number: Failure(500, after_caching=True) if number == 5 else None, **flags)
    run = audit(provider, "--max-tokens", 11_000)
    assert 0 < provider.billed <= run.result["tokens"] <= 11_000 and run.says("raise --max-tokens")


def test_a_server_that_counts_nothing_is_told_a_budget_that_suffices(audit):
    short = audit(Provider(counts="none"), "--rounds", 2, "--max-tokens", 11_000)
    needed = re.search(r"all rounds need --max-tokens (\d+)", short.err)[1]
    assert audit(Provider(counts="none"), "--rounds", 2, "--max-tokens", needed).result["stopped"] is None


@pytest.mark.parametrize("choice", [{"delta": {"role": "assistant"}}, {"delta": {}, "finish_reason": "error"}])
def test_a_stream_that_fails_or_ends_early_is_no_answer(audit, monkeypatch, choice):
    provider = Provider()
    working = provider._completion
    monkeypatch.setattr(
        provider, "_completion", lambda *each: working(*each) if len(provider.posts) < 6 else [{"choices": [choice]}]
    )
    run = audit(provider)
    assert run.says("no leak was seen in 5 answers") and run.says("3 requests in a row failed")


def test_a_server_that_fails_on_a_salt_is_audited_without(audit):
    run = audit(Provider(fail=lambda number: Failure(500) if number in (3, 4) else None), "--rounds", 1)
    assert (run.result["rounds"], run.result["server"]["accepts_salt"]) == (1, False)


def test_a_server_that_ignores_the_limit_on_answers_is_left_alone(audit):
    provider = Provider(answer_tokens=900)
    run = audit(provider)
    assert (run.status, len(provider.posts)) == (2, 1) and run.says("the budget cannot be kept")


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_honoured_and_the_rate_falls(audit, as_date):
    value = email.utils.formatdate(time.time() + 290, usegmt=True) if as_date else "100"
    provider = Provider(fail=lambda number: Failure(429, (("Retry-After", value),)) if number == 5 else None)
    assert audit(provider, "--rounds", 1).result["rounds"] == 1
    assert gaps(provider)[5] >= 100 and min(gaps(provider)[6:]) > 3.5
    assert provider.posts[4].body == provider.posts[5].body


@pytest.mark.parametrize(
    ("failure", "tries", "advice"),
    [
        (Failure(429), 3, "lower --rate"),
        (Failure(429, (("Retry-After", "3600"),)), 1, "try again later"),
        (Failure(500), 3, "3 requests in a row failed (the last: status 500)"),
        (Failure(400), 3, "status 400"),
        (Failure(200), 3, "an error or no completion"),
        (Failure(401), 1, "put a key for this model in KVFORENSICS_API_KEY"),
        (Failure(402), 1, "check the credit"),
    ],
)
def test_errors_end_the_audit(audit, failure, tries, advice):
    provider = Provider(fail=from_request(4, failure))
    run = audit(provider)
    assert (run.status, len(provider.posts)) == (3, 3 + tries) and run.says(advice)
    assert all(gap >= 10 for gap in gaps(provider)[4:])


def test_scattered_errors_end_it_too(audit):
    provider = Provider(fail=lambda number: Failure(500) if number % 2 else None)
    assert audit(provider).says("10 requests failed") and len(provider.posts) == 19


@pytest.mark.parametrize("number", [1, 5])
def test_no_request_follows_one_that_timed_out(audit, number):
    provider = Provider()
    respond = provider.respond

    def slowly(request):
        provider.clock.sleep(200 * (len(provider.received) + 1 == number))
        return respond(request)

    provider.respond = slowly
    assert audit(provider).says("raise --timeout") and len(provider.received) == number


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGHUP])
def test_an_interrupt_lets_the_request_finish_and_keeps_the_result(audit, stop, hangups_arrive):
    provider = Provider(fail=lambda number: number == 6 and os.kill(os.getpid(), stop))
    run = audit(provider)
    assert (run.status, len(provider.posts)) == (130, 6)
    assert run.result["log"][-1]["served"] and run.result["stopped"] == "it was interrupted"


def test_no_redirect_and_no_proxy(audit, monkeypatch):
    elsewhere = Provider()
    with serving(elsewhere) as url:
        for variable in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
            monkeypatch.setenv(variable, url)
        run = audit(Provider(fail=from_request(1, Failure(307, (("Location", f"{url}/chat/completions"),)))))
    assert (run.status, elsewhere.received) == (2, []) and run.says("no redirect is followed")


def test_prompts_shrink_to_the_stated_context(audit):
    provider = Provider(context=400)
    assert audit(provider, "--prompt-words", 1200, "--rounds", 1).result["rounds"] == 1
    assert 200 < max(len(each.body["messages"][0]["content"].split()) for each in provider.posts) + 32 <= 320
    small = Provider(context=128)
    assert audit(small).says("has no room") and small.posts == []


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"refuses": ("max_tokens", "temperature")}, {"limit_field": "max_completion_tokens", "temperature": False}),
        ({"refuses": ("stream_options",)}, {"stream": False}),
        ({"refuses": ("stream",), "names_refused": False}, {"stream": False, "temperature": False}),
        ({"apis": ("/completions",)}, {"api": "completions"}),
        ({"base": "/openai/v1"}, {}),
        ({"base": "/v1beta/openai"}, {}),
    ],
)
def test_it_adapts_to_the_server_and_always_limits_the_answer(audit, flags, expected):
    provider = Provider(**flags)
    run = audit(provider, "--rounds", 1)
    usual = {"api": "chat", "limit_field": "max_tokens", "temperature": True, "stream": True}
    assert run.result["server"]["request_format"] == usual | expected
    assert all(each["served"] and each["prompt_tokens"] for each in run.result["log"] if each["round"] == 0)
    assert all(32 in (each.body.get("max_tokens"), each.body.get("max_completion_tokens")) for each in provider.posts)


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"leak": "stale-page"},
        {"leak": "in-error"},
        {"context": 4096, "refuses": ("temperature",)},
        {"apis": ()},
        {"keys": KEYS[:1]},
        {"fail": from_request(6, Failure(500, (("Retry-After", STRANGER),)))},
        {"fail": from_request(1, Failure(302, (("Location", STRANGER),)))},
    ],
)
def test_no_text_of_the_servers_and_no_key_is_shown_or_stored(audit, tmp_path, flags):
    junit = tmp_path / "junit.xml"
    run = audit(Provider(stranger=True, **flags), "--rounds", 1, "--junit", junit)
    assert run.status in (1, 2, 3)
    everything = run.all_output + (junit.read_text() if junit.exists() else "")
    for text in (*STRANGER.split()[::2], *KEYS, "It is:", "cannot decode"):
        assert text.lower() not in everything.lower()


@pytest.mark.parametrize(
    "reply",
    [
        STRANGER.encode(),
        b"HTTP/1.1 200 OK\r\n\r\n<html>" + STRANGER.encode() + b"\xff",
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n" + STRANGER.encode(),
        b"HTTP/1.1 200 OK\r\n\r\n" + b"[" * 100_000,
        b"HTTP/1.1 200 OK\r\n\r\n" + json.dumps({"usage": {"prompt_tokens": STRANGER}, "data": 1}).encode(),
        b"",
    ],
    ids=["no-http", "html", "bad-chunk", "deep", "wrong-types", "nothing"],
)
def test_a_server_that_is_no_api_gets_a_clear_error(audit, reply):
    provider = Provider()
    provider.respond = lambda request: reply
    run = audit(provider)
    assert run.status == 2 and run.says("check the URL") and "Zorblatt" not in run.all_output


@pytest.mark.parametrize(
    ("options", "settings", "message"),
    [
        (["--rate", "nan"], {}, "--rate must be between"),
        (["--prompt-words", 10**6], {}, "--prompt-words must be between"),
        (["--fail-on", "double-release"], {}, "knows no hazard"),
        (["--api", "chat"], {"url": "{}/completions"}, "give the base URL"),
        ([], {"url": "{}?key=" + KEYS[0]}, "put an API key in"),
        ([], {"url": "{}/a\x01"}, "control character"),
        ([], {"keys": ("", KEYS[1])}, "put the first tenant's key there"),
        ([], {"keys": (KEYS[0], "two\nlines")}, "KVFORENSICS_SECOND_API_KEY has a character"),
    ],
)
def test_bad_input_is_refused_before_anything_is_sent(audit, options, settings, message):
    provider = Provider()
    run = audit(provider, *options, **settings)
    assert (run.status, provider.received) == (2, []) and run.says(message) and KEYS[0] not in run.err


def test_a_wrong_model_or_second_key_is_named(audit):
    assert audit(Provider(), "--model", "other").says("check --model")
    assert audit(Provider(keys=KEYS[:1])).says("put a key for this model in KVFORENSICS_SECOND_API_KEY")


def test_the_models_name_stays_text(audit, monkeypatch):
    name = f"<b>{MODEL}</b>\x1b[2J"
    monkeypatch.setattr("tests.api_audit.provider.MODEL", name)
    run = audit(Provider(), "--model", name, "--rounds", 1)
    assert run.status == 3 and "\x1b" not in run.all_output
    assert "<b>" not in (run.folder / "audit-api.md").read_text()
