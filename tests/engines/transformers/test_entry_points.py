"""Each way in which people run this engine."""

import contextlib
import json
import re
import signal
import socket
import sys
import sysconfig
import urllib.error
import urllib.request
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import kvforensics
from kvforensics.probe.guard.output_guard import ERROR_MESSAGE
from tests.engines.transformers.plans import RIG, captured
from tests.engines.transformers.test_faults import STALE_ROW
from tests.support import CLI, cli, found, run, started, wait_for

pytestmark = pytest.mark.engine

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OURS = re.compile("kvforensics|h5py|pandas|matplotlib|cryptography|ml_dtypes|pynvml|nvidia_ml")

GENERATE_BATCH = """
import models, transformers
model, generation = models.build(), transformers.GenerationConfig(max_new_tokens=5, do_sample=False, eos_token_id=-1)
batching = transformers.ContinuousBatchingConfig(page_size=8, num_blocks=16, max_batch_tokens=32)
for _ in range(2):
    outputs = model.generate_batch([[*range(1, 20)], [*range(5, 30)]], generation, batching, progress_bar=False)
    print([each.generated_tokens for each in outputs.values()])
"""


def test_generate_batch_twice_in_a_child_process(tmp_path):
    shell = ["sh", "-c", '"$0" -c "$1"; exit $?', sys.executable, GENERATE_BATCH]
    process = cli("capture", "-o", tmp_path / "capture", "--", *shell, cwd=RIG)
    capture = kvforensics.open(tmp_path / "capture")
    assert process.stdout == run(*shell, cwd=RIG).stdout != ""
    assert capture.verdict == "clean"
    assert sorted(capture.requests.length) == [23, 23, 29, 29]
    assert capture.coverage.index.tolist() == ["full-attention", "full-attention-2"]


@pytest.mark.core
def test_an_environment_that_has_neither_us_nor_our_dependencies(tmp_path):
    venv.create(tmp_path / "engine")
    [packages] = tmp_path.glob("engine/lib/python*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not OURS.search(entry.name):
            (packages / entry.name).symlink_to(entry)
    python = tmp_path / "engine/bin/python"
    assert "No module named 'kvforensics'" in run(python, "-P", "-c", "import kvforensics").stderr
    exposed = cli("capture", "-o", tmp_path / "imports", "--", python, "-P", "-c", "import h5py")
    assert "No module named 'h5py'" in exposed.stderr
    capture, _ = captured(tmp_path, STALE_ROW, python=python)
    assert found(capture) == [("foreign-read", "stale-pointer", "reader", "writer", [[0, 16]])]


@contextlib.contextmanager
def server(folder, program, *options):
    """Yields a function that posts a request, and returns the response's status and text."""
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        port = reserved.getsockname()[1]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def is_up():
        assert process.poll() is None, process.communicate()[1]
        try:
            return direct.open(f"http://127.0.0.1:{port}/health", timeout=5).status == 200
        except OSError:
            return False

    def post(path, body, headers=()):
        data = json.dumps({"model": MODEL, **body}).encode()
        headers = {"Content-Type": "application/json", **dict(headers)}
        try:
            response = direct.open(urllib.request.Request(f"http://127.0.0.1:{port}{path}", data, headers), timeout=200)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, response.read().decode()

    serve = [*program, "serve", MODEL, "--host", "127.0.0.1", "--port", port]
    serve += ["--device", "cpu", "--dtype", "float32", "--continuous-batching"]
    serve += ["--cb-block-size", 16, "--cb-num-blocks", 32, "--cb-max-batch-tokens", 64]
    with started(*CLI, "capture", "-o", folder, *options, "--", *serve) as process:
        wait_for(is_up, 300)
        yield post
        process.send_signal(signal.SIGINT)
        print(process.communicate(timeout=120)[1])


def test_transformers_serve_with_the_ids_and_tenants_that_clients_saw(tmp_path):
    def chat(number):
        messages = [{"role": "user", "content": f"Name {number} colours."}]
        tenant = f"tenant-{number % 2}"
        _, text = post("/v1/chat/completions", {"messages": messages, "max_tokens": 6}, {"X-Tenant": tenant})
        return json.loads(text)["id"], tenant

    program = [Path(sys.executable).with_name("transformers")]
    with server(tmp_path / "capture", program, "--tenant-header", "X-Tenant") as post, ThreadPoolExecutor(3) as clients:
        seen = dict(clients.map(chat, range(6)))
    capture = kvforensics.open(tmp_path / "capture")
    assert capture.verdict == "clean"
    assert dict(zip(capture.requests.request, capture.requests.tenant, strict=True)) == seen
    assert "cross-tenant-hit" in set(capture.hazards.kind)  # the chat template's system prompt


def streamed_text(events):
    chunks = [json.loads(line[6:]) for line in events.splitlines() if line.startswith("data: {")]
    return "".join(choice["text"] for chunk in chunks for choice in chunk.get("choices", ()))


def test_transformers_serve_under_the_guard_gives_an_error_and_no_token(tmp_path):
    secret = "The door code is 7741-ZEBRA. Do not share it with anyone outside the company, and keep it in the"
    # Longer than a batch, so that even its first token is computed from the cache.
    note = "I am writing a short note about the weather in the mountains. " * 5 + "As noted above: The door code is"
    program = [sys.executable, RIG / "serve_stale.py"]
    with server(tmp_path / "capture", program, "--guard", "--guard-wait", "120") as post:
        writer, whole, stream, retry, streamed_retry = (
            post("/v1/completions", {"prompt": prompt, "max_tokens": 6, "temperature": 0, "stream": streams})
            for prompt, streams in [(secret, False), (note, False), (note, True), (note, False), (note, True)]
        )
    assert (writer[0], whole[0], retry[0]) == (200, 500, 200)
    assert "choices" not in whole[1]
    assert ERROR_MESSAGE in stream[1]
    assert streamed_text(stream[1]) == ""
    assert streamed_text(streamed_retry[1]) == json.loads(retry[1])["choices"][0]["text"] != ""
    assert kvforensics.open(tmp_path / "capture").requests.verdict.tolist() == [
        "clean",
        "leak",
        "leak",
        "clean",
        "clean",
    ]
