"""vLLM's HTTP server: the ids that its endpoints hand out, and SIGTERM while it streams."""

import contextlib
import http.client
import json
import signal

import pytest

import kvforensics
from tests.engines import front_ends
from tests.engines.audit.deployments import worded_model
from tests.engines.front_ends import CHAT
from tests.engines.isolation import isolated
from tests.engines.vllm.engine import LEGACY, NEW, NEWEST, RIG, Server, environment, serving
from tests.support import wait_for

pytestmark = [pytest.mark.engine, pytest.mark.vllm]

FEW = {"model": "worded", "max_tokens": 3}
RESPONSES = {"model": "worded", "input": "Name a colour.", "max_output_tokens": 4}
SCORING = {"query": "Is it", "items": [" red", " blue"], "label_token_ids": [5, 6]}
GENERATING = {
    "batch-of-samples": (4, "/v1/completions", FEW | {"prompt": ["One", "Two"], "n": 2}),
    "streamed": (1, "/v1/completions", FEW | {"prompt": "Three", "stream": True}, "gateway-1"),
    "beams": (3, "/v1/completions", FEW | {"prompt": "Four", "n": 2, "use_beam_search": True, "max_tokens": 2}),
    "chat": (2, "/v1/chat/completions", FEW | {"messages": CHAT, "n": 2}, "gateway-2"),
    "chat-batch": (2, "/v1/chat/completions/batch", FEW | {"messages": [CHAT, CHAT]}),
    "responses": (1, "/v1/responses", RESPONSES, "gateway-3"),
    "streamed-responses": (1, "/v1/responses", RESPONSES | {"stream": True}),
    "messages": (1, "/v1/messages", FEW | {"messages": CHAT}),
    "streamed-messages": (1, "/v1/messages", FEW | {"messages": CHAT, "stream": True}),
    "scoring": (2, "/generative_scoring", SCORING),
    "given-scoring": (2, "/generative_scoring", SCORING, "gateway-4"),
}
POOLING = {
    "embeddings": (2, "/v1/embeddings", {"input": ["One", "Two"]}),
    "given-embeddings": (1, "/v1/embeddings", {"input": "Three"}, "gateway-1"),
    "cohere": (2, "/v2/embed", {"model": "worded", "texts": ["Four", "Five"]}),
    "pooling": (2, "/pooling", {"input": ["Six", "Seven"], "task": "embed"}),
    "score": (3, "/score", {"queries": "Is it", "documents": ["red", "blue"]}, "gateway-2"),
    "rerank": (3, "/rerank", {"query": "Was it", "documents": ["green", "grey"]}),
}


def serve_until_sigterm(folder, release, model, calls, options):
    """Returns the ids, and how many tokens of the last stream came."""
    options |= {"served_model_name": "worded", "enable_request_id_headers": True}
    server = Server(folder, "server", release, model, blocks=40, **options)
    wait_for(server.is_up, 800)
    seen = front_ends.ask_all(server.port, calls)
    body = {"prompt": [5, 6, 7], "max_tokens": 180, "ignore_eos": True, "stream": True, "return_token_ids": True}
    tokens = 0
    stream = front_ends.open_url(server.port, "/v1/completions", body, {"X-Tenant": "cut"}, timeout=60)
    # Having killed its engine, the server may leave the stream open and wait for the client to hang up.
    with stream, contextlib.suppress(http.client.IncompleteRead, TimeoutError):
        for count, line in enumerate(stream):
            if line.startswith(b"data: {"):
                tokens += sum(len(choice["token_ids"]) for choice in json.loads(line[6:]).get("choices", ()))
            if count == 6:
                server.process.send_signal(signal.SIGTERM)
    server.process.wait(120)
    return seen, tokens


def check_cut_stream(capture, tokens):
    [cut] = capture.requests.query("tenant == 'cut'").itertuples()
    assert 0 < tokens < 180
    assert cut.verdict == "clean"
    assert cut.verified[0][1] >= 3 + tokens - 1


# In 0.29.0, only the older runner can sample at random on a CPU.
@pytest.mark.parametrize("release", [NEW, NEWEST, LEGACY])
def test_each_id_leads_to_its_whole_response_and_sigterm_in_a_stream_leaves_no_gap(tmp_path, release):
    seen, tokens = isolated(serve_until_sigterm, tmp_path, release, worded_model(tmp_path), GENERATING, {})
    assert any(each.startswith("msg_") for each in seen["responses"])
    capture = front_ends.check_ids(tmp_path / "server", GENERATING, seen)
    for tenant, ids in seen.items():
        assert set(capture.requests[capture.requests.tenant == tenant].request) == {ids[0]}
    check_cut_stream(capture, tokens)
    assert "cannot be read" not in (tmp_path / "server.log").read_text()


def serve_pooling(folder, model):
    server = Server(folder, "server", NEW, model, runner="pooling", convert="embed", served_model_name="worded")
    with serving(server):
        return front_ends.ask_all(server.port, POOLING)


def test_the_ids_of_pooling_endpoints(tmp_path):
    seen = isolated(serve_pooling, tmp_path, worded_model(tmp_path))
    assert {ids[0].partition("-")[0] for ids in seen.values()} == {"embd", "pooling", "score"}
    requests = front_ends.check_ids(tmp_path / "server", POOLING, seen).requests
    for tenant, ids in seen.items():
        assert set(requests[requests.tenant == tenant].request) == {ids[0]}


def test_sigterm_in_a_stream_on_two_ranks(tmp_path):
    _, tokens = isolated(serve_until_sigterm, tmp_path, NEW, worded_model(tmp_path), {}, {"tensor_parallel_size": 2})
    capture = kvforensics.open(tmp_path / "server")
    assert capture.verdict == "clean", capture
    check_cut_stream(capture, tokens)


def test_front_ends_that_are_out_of_reach_say_so(tmp_path):
    starts = {
        "vLLM's Rust front end": "vllm.v1.utils:RustFrontendProcessManager",
        "a front end other than `vllm serve`, such as Dynamo": "vllm.v1.engine.async_llm:AsyncLLM",
        "vLLM's offline `LLM`": "vllm.v1.engine.llm_engine:LLMEngine",
    }
    front_ends.check_warnings(tmp_path, RIG / "bin/python", environment(NEW), starts)
