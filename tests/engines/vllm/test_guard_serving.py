"""`--guard` with `vllm serve`, judged by what HTTP clients received."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvforensics.probe.guard.output_guard import ERROR_MESSAGE
from tests.engines.isolation import isolated
from tests.engines.vllm.engine import LEGACY, NEW, NEWEST, OLD, Run, Server, serving
from tests.engines.vllm.guarded import GUARD, check_no_warning
from tests.engines.vllm.scenarios import COMPLETIONS, completion, words
from tests.engines.vllm.traffic import prompt

pytestmark = [pytest.mark.engine, pytest.mark.vllm]

CHAT = "/v1/chat/completions"
GOOD_TOKENS = 2  # of a "stale" request
NEW_TOKENS = 5
PLANTS = {"marked.wrong_hits": {}, "marked.stale_rows": {"after": GOOD_TOKENS}, "marked.endings": {}}
PLANTS |= {"stand_ins.late_device": {}}
STREAM = {"stream": True}
# A "misled" request reads wrong KV in its prefill, and a "stale" one in its second decode step.
VICTIMS = {
    "misled-whole": (COMPLETIONS, {}),
    "misled-stream": (COMPLETIONS, STREAM),
    "misled-chat-stream": (CHAT, STREAM),
    "stale-stream": (COMPLETIONS, STREAM | {"logprobs": 2}),
    "stale-chat": (CHAT, {"logprobs": True}),
    "stale-echo": (COMPLETIONS, {"prompt_logprobs": 1}),
    "stale-samples": (COMPLETIONS, {"n": 2, "temperature": 1, "seed": 1, "max_tokens": 150}),
}
STOPPED_BY_A_STRING = {"string-whole": {}, "string-stream": STREAM, "string-samples": {"n": 2, "temperature": 1}}


def ask(server, name, path, body, **headers):
    """The status, and of the body or its chunks: the error, the token ids and the logprobs."""
    status, text = server.exchange(path, body, Request_Id=name, **headers)
    lines = [line.removeprefix("data: ") for line in text.splitlines() if line and "[DONE]" not in line]
    chunks = list(map(json.loads, lines))
    choices = [choice for chunk in chunks for choice in chunk.get("choices", ())]
    return {
        "status": status,
        "error": chunks[-1].get("error"),
        "tokens": [token for choice in choices for token in choice.get("token_ids") or ()],
        "logprobs": [each for choice in choices for each in (choice["logprobs"] or {}).get("token_logprobs", ())],
        "data": chunks[-1].get("data"),
    }


def body_for(name, path, more):
    body = completion(prompt(name, 20), NEW_TOKENS) | more
    if path == CHAT:
        body["messages"] = [{"role": "user", "content": words(body.pop("prompt"))}]
    return body


def pause_in_a_stream(server, mode, headers):
    """The stream's finish reason and its tokens."""
    body = completion(prompt("paused", 5), 12 if mode == "keep" else 180, stream=True)
    with server.open(COMPLETIONS, body, **headers) as stream:
        lines = [stream.readline()]
        server.post(f"/pause?mode={mode}&clear_cache=false", {})
        server.post("/resume", {})
        lines += stream.readlines()
    choices = [json.loads(line.removeprefix(b"data: "))["choices"][0] for line in lines if b"choices" in line]
    return choices[-1]["finish_reason"], sum(len(choice["token_ids"] or ()) for choice in choices)


def generate(folder, release, options, headers):
    plants = PLANTS | options.pop("plants", {})
    env = {"VLLM_SERVER_DEV_MODE": "1"}
    server = Server(folder, "server", release, blocks=120, plants=plants, env=env, capture=GUARD, **options)
    bystander = body_for("bystander", COMPLETIONS, {"logprobs": 1, "max_tokens": 8})
    replies = {}

    def note(name, path, body):
        replies[name] = ask(server, name, path, body, **headers)

    with serving(server), ThreadPoolExecutor(1) as beside:
        note("alone", COMPLETIONS, bystander)
        for index, (name, (path, more)) in enumerate(VICTIMS.items()):
            note(f"writer-{index}", COMPLETIONS, completion(prompt(index, 20), 1))  # the last one's block was evicted
            body = body_for(name, path, more)
            asked = beside.submit(note, f"beside-{index}", COMPLETIONS, bystander) if "logprobs" in more else None
            note(name, path, body)
            if "n" not in more:
                note(f"retry-{index}", path, body)
                note(f"control-{index}", path, body | {"cache_salt": "apart"})
            if asked:
                asked.result()
        for name, more in STOPPED_BY_A_STRING.items():
            note(name, COMPLETIONS, bystander | {"stop": ["w"], "min_tokens": 3, "max_tokens": 100} | more)
        pauses = {mode: pause_in_a_stream(server, mode, headers) for mode in ("keep", "abort")}
    return replies, pauses


def check_error(reply, is_stream=False):
    assert reply["status"] == (200 if is_stream else 503), reply
    assert (reply["error"]["code"], reply["error"]["message"]) == (503, ERROR_MESSAGE)


REPLICAS = {"model": "latent", "plants": {"stand_ins.latent_attention": {}}}
REPLICAS |= {"data_parallel_size": 2, "api_server_count": 2}


@pytest.mark.parametrize(
    ("release", "options", "headers"),
    [(LEGACY, {}, {}), (NEWEST, {}, {}), (NEW, REPLICAS, {"data_parallel_rank": "1"})],
    ids=[LEGACY, NEWEST, "two replicas and two API servers"],
)
def test_a_victim_gets_an_error_and_its_retry_the_right_answer(tmp_path, release, options, headers):
    """On 0.29.0, the newer runner's sampling kernel cannot run in Triton's interpreter."""
    replies, pauses = isolated(generate, tmp_path, release, options, headers)
    for index, (name, (_, more)) in enumerate(VICTIMS.items()):
        victim = replies.pop(name)
        is_stream = "stream" in more
        check_error(victim, is_stream)
        most = GOOD_TOKENS if is_stream and "stale" in name else 0
        assert len(victim["tokens"]) <= most >= len(victim["logprobs"]), name
        if control := replies.get(f"control-{index}"):
            assert len(control["tokens"]) == NEW_TOKENS
            assert replies[f"retry-{index}"]["tokens"] == control["tokens"], name
            assert victim["tokens"] == control["tokens"][: len(victim["tokens"])]
        if beside := replies.get(f"beside-{index}"):
            assert beside["tokens"] == replies["alone"]["tokens"]
            assert beside["logprobs"] == pytest.approx(replies["alone"]["logprobs"], abs=1e-3)
    assert {(reply["status"], reply["error"]) for reply in replies.values()} == {(200, None)}
    whole, stream, samples = (replies[name] for name in STOPPED_BY_A_STRING)
    assert whole["tokens"] == stream["tokens"] == replies["alone"]["tokens"][: len(stream["tokens"])]
    assert whole["logprobs"] == pytest.approx(stream["logprobs"], abs=1e-3)
    assert len(samples["tokens"]) == 2 * len(whole["tokens"]) > 0
    assert pauses["keep"] == ["length", 12]
    assert pauses["abort"][0] == "abort"

    served = Run(tmp_path, "server")
    ended_early = {each["request"] for what in ("FINISHED_ERROR", "FINISHED_ABORTED") for each in served.noted(what)}
    assert {f"{sample}_cmpl-stale-samples-0" for sample in (0, 1)} <= ended_early
    check_no_warning(served)


def pool(folder, release):
    options = {"runner": "pooling", "convert": "embed"}
    server = Server(folder, "server", release, blocks=60, plants=PLANTS, capture=GUARD, **options)
    bodies = {
        "/v1/embeddings": {"input": words(prompt("embedded", 20))},
        "/score": {"queries": words(prompt("query", 20)), "documents": [words(prompt("document", 20))]},
    }
    replies = []
    with serving(server):
        for path, body in bodies.items():
            ask(server, "writer", "/v1/embeddings", {"input": words(prompt(path, 20))})
            asked = {"misled": body, "retry": body, "control": body | {"cache_salt": "apart"}}
            replies.append([ask(server, name, path, each) for name, each in asked.items()])
    return replies


@pytest.mark.parametrize("release", [OLD, NEW])
def test_no_embedding_or_score_comes_from_wrong_kv(tmp_path, release):
    for field, (victim, retry, control) in zip(("embedding", "score"), isolated(pool, tmp_path, release), strict=True):
        check_error(victim)
        assert victim["data"] is None
        assert retry["data"][0][field] == pytest.approx(control["data"][0][field], abs=1e-4)
