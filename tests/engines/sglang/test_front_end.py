"""SGLang's HTTP server: tenants from a header, the ids that it hands out, and the ways in which it is stopped."""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import kvforensics
from tests.engines import front_ends
from tests.engines.audit.deployments import worded_model
from tests.engines.front_ends import CHAT
from tests.engines.sglang import servers
from tests.engines.sglang.servers import RIG, Server, isolated, serving
from tests.support import CLI, cli, wait_for

pytestmark = [pytest.mark.engine, pytest.mark.sglang]

PORT = 31000
FEW = {"model": "default", "max_tokens": 3}
SAMPLING = {"max_new_tokens": 3}
RESPONSES = {"model": "default", "input": "Name a colour.", "max_output_tokens": 6}
# With n=2, SGLang first sends each prompt by itself, to cache it.
CALLS = {
    "generate": (1, "/generate", {"text": "One", "sampling_params": SAMPLING}),
    "generate-samples": (3, "/generate", {"text": "One two", "sampling_params": SAMPLING | {"n": 2}}),
    "generate-batch": (2, "/generate", {"text": ["One", "Two"], "sampling_params": SAMPLING}),
    "generate-tokens": (2, "/generate", {"input_ids": [[5, 6], [7, 8]], "sampling_params": SAMPLING}),
    "samples": (3, "/v1/completions", FEW | {"prompt": "Three", "n": 2}),
    "batch-of-samples": (6, "/v1/completions", FEW | {"prompt": ["Four", "Five"], "n": 2, "rid": "mine"}),
    "streamed-samples": (3, "/v1/completions", FEW | {"prompt": "Six", "n": 2, "stream": True}),
    "chat": (3, "/v1/chat/completions", FEW | {"messages": CHAT, "n": 2}, "gateway-1"),
    "streamed-chat": (1, "/v1/chat/completions", FEW | {"messages": CHAT, "stream": True}),
    "responses": (1, "/v1/responses", RESPONSES),
    "streamed-responses": (1, "/v1/responses", RESPONSES | {"stream": True}),
    "messages": (1, "/v1/messages", FEW | {"messages": CHAT}),
    "streamed-messages": (1, "/v1/messages", FEW | {"messages": CHAT, "stream": True}),
    "score": (
        2,
        "/v1/score",
        {"model": "default", "query": "Is it", "items": [" red", " blue"], "label_token_ids": [5, 6]},
        "gateway-2",
    ),
}


def serve_until_ctrl_c(folder, release, model, flags):
    command = servers.server_command(PORT, "", 512, [*flags, "--served-model-name", "default"], model, False, 512)
    command = [
        "setsid",
        "--ctty",
        *CLI,
        "capture",
        "-o",
        f"{folder}/server",
        "--tenant-header",
        "X-Tenant",
        "--",
        *command,
    ]
    keyboard, terminal = os.openpty()
    log = Path(folder, "server.log")
    with log.open("w") as output:
        settings = servers.environment(release) | ({"SGLANG_CPU_OMP_THREADS_BIND": "0|1"} if flags else {})
        process = subprocess.Popen(list(map(str, command)), env=settings, stdin=terminal, stdout=output, stderr=output)
    workers = 2 if flags else 1
    wait_for(lambda: process.poll() is not None or log.read_text().count("fired up and ready") >= workers, 800)
    assert process.poll() is None, log.read_text()[-6000:]
    seen = front_ends.ask_all(PORT, CALLS)
    for tenant in ("first", "second"):
        front_ends.ask(PORT, tenant, "/generate", {"text": tenant, "rid": "reused", "sampling_params": SAMPLING})
    os.write(keyboard, b"\x03")
    process.wait(120)
    return seen


@pytest.mark.parametrize(("release", "flags"), [("0.5.19", ""), ("1.0.1", "--dp-size 2 --tokenizer-worker-num 2")])
def test_each_id_leads_to_its_whole_response_and_ctrl_c_leaves_no_gap(tmp_path, release, flags):
    seen = isolated(serve_until_ctrl_c, tmp_path, release, worded_model(tmp_path), flags.split())
    seen["batch-of-samples"].append("mine")
    assert seen["messages"][0].startswith("msg_")
    requests = front_ends.check_ids(tmp_path / "server", CALLS, seen).requests
    assert requests.query("request == 'reused'").sort_values("arrived").tenant.tolist() == ["first", "second"]
    for tenant in ("samples", "messages", "streamed-messages"):
        assert set(requests[requests.tenant == tenant].request) == {seen[tenant][0]}
    assert "cannot be read" not in (tmp_path / "server.log").read_text()


def serve_both_sides(folder, tokens):
    options = {"capture": ["--tenant-header", "Authorization"]}
    prefill, decode = (Server(folder, role, "0.5.22", 256, **options) for role in ("prefill", "decode"))
    ids = []
    with serving(prefill, decode), ThreadPoolExecutor(2) as clients:
        for token in tokens:
            # As from a router: one body goes to both, and each draws an id of its own.
            body = servers.routed(prefill, servers.generation(None, [5, 6, 7, len(ids) + 8], 3))
            headers = {"Authorization": f"Bearer {token}"}
            replies = [
                clients.submit(front_ends.open_url, each.port, "/generate", body, headers) for each in (prefill, decode)
            ]
            ids.append([json.load(each.result())["meta_info"]["id"] for each in replies])
    return ids


def test_a_bearer_token_is_one_tenant_on_prefill_and_decode_and_is_stored_nowhere(tmp_path):
    tokens = ["first-secret-token", "second-secret-token"]
    ids = isolated(serve_both_sides, tmp_path, tokens)
    folders = [tmp_path / "prefill", tmp_path / "decode"]
    capture = kvforensics.open(*folders)
    assert capture.verdict == "clean", capture
    for token, (on_prefill, on_decode) in zip(tokens, ids, strict=True):
        lookup = cli("tenants", *folders, "--credential", "--key-file", tmp_path / "key", "--json", input=token)
        [row] = json.loads(lookup.stdout)["tenants"]
        assert set(capture.requests[capture.requests.tenant == row["tenant"]].request) == {on_prefill, on_decode}
        assert {each["request"] for each in capture.explain(on_decode).to_dict()["requests"]} == {on_prefill, on_decode}
    assert not any(b"secret-token" in each.read_bytes() for each in tmp_path.rglob("*") if each.is_file())


SCRIPT = """
import json, sys, time
import sglang
from sglang.srt.managers.scheduler_components.request_retirer import RequestRetirer

# The answer leaves before the request's slots are released. This holds the scheduler between the two.
def slow_release(self, request, release=RequestRetirer.release, **options):
    time.sleep(30 if request.rid == "last" else 0)
    return release(self, request, **options)

RequestRetirer.release = slow_release

if __name__ == "__main__":
    engine = sglang.Engine(
        model_path=sys.argv[1], skip_tokenizer_init=True, device="cpu", attention_backend="torch_native",
        dtype="float32", grammar_backend="none", sampling_backend="pytorch", host="127.0.0.1",
        context_length=256, max_total_tokens=256, max_running_requests=8, sleep_on_idle=True,
    )
    sampling = {"max_new_tokens": 4, "ignore_eos": True}
    samples = engine.generate(input_ids=[5, 6, 7], sampling_params=sampling | {"n": 2})
    print(json.dumps([each["meta_info"]["id"] for each in samples]), flush=True)
    engine.generate(input_ids=[8, 9, 10], sampling_params=sampling, rid="last")
    engine.shutdown()
"""


def run_script(folder):
    command = [*CLI, "capture", "-o", f"{folder}/script", "--tenant-header", "X-Tenant", "--"]
    command += [RIG / "bin/python", f"{folder}/script.py", RIG / "models/tiny"]
    done = subprocess.run(list(map(str, command)), env=servers.environment("1.0.1"), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-6000:]
    return json.loads(done.stdout.splitlines()[-1]), done.stderr


def test_an_offline_engine_that_is_shut_down_before_it_releases_its_last_request(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    samples, errors = isolated(run_script, tmp_path)
    assert "--tenant-header X-Tenant cannot be read from SGLang's `Engine`" in errors
    capture = kvforensics.open(tmp_path / "script")
    assert capture.verdict == "clean", capture
    [last] = capture.explain("last").to_dict()["requests"]
    assert (last["status"], last["verdict"], last["verified"]) == ("unknown", "clean", [[0, 6]])
    assert [len(capture.explain(each).to_dict()["requests"]) for each in samples] == [3, 3]


def test_front_ends_that_are_out_of_reach_say_so(tmp_path):
    starts = {
        "SGLang's Rust server": "sglang.srt.entrypoints.http_server:launch_server",
        "SGLang's --grpc-port": "sglang.srt.entrypoints.http_server:_start_native_grpc_server_for_runtime",
        "SGLang's gRPC server": "sglang.srt.entrypoints.grpc_server:serve_grpc",
    }
    settings = servers.environment("0.5.19") | {"SGLANG_RUST_SERVER": "1"}
    front_ends.check_warnings(tmp_path, RIG / "bin/python", settings, starts)
