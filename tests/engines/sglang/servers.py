"""Real SGLang servers on a CPU, each under its own `kvforensics capture`, in a network namespace of their own."""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.engines.isolation import isolated as isolated
from tests.support import CLI, QUIET, ROOT, wait_for

RIG = ROOT / ".rigs/sglang"
SOURCES = Path(__file__).parent / "rig"
_KEPT_MODELS = ("llama", "llama_eagle", "gpt2", "transformers", "deepseek_v2", "glm4_moe", "mellum", "qwen3_next")
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_ports = itertools.count(31000, 10)
_rooms = itertools.count(7001)


def environment(release):
    enclosing_capture = os.environ["PYTHONPATH"] + ":" if "KVFORENSICS_CAPTURE" in os.environ else ""
    models = (RIG / "releases" / release / "sglang/srt/models").glob("*")
    return os.environ | QUIET | {
        "PYTHONPATH": f"{enclosing_capture}{SOURCES / 'site'}:{RIG / 'releases' / release}",
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONWARNINGS": "ignore",
        "LD_LIBRARY_PATH": ":".join(str(each.parent) for each in (RIG / "system").rglob("lib*.so.*")),
        "OMP_NUM_THREADS": "1",
        "TORCHDYNAMO_DISABLE": "1",
        "TRITON_INTERPRET": "1",  # the paged allocator's kernels
        "CUDA_HOME": "/nonexistent",  # or a kernel that has no stand-in is compiled for minutes before it fails
        "HF_HUB_OFFLINE": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "MC_FORCE_TCP": "1",
        "MOONCAKE_PROTOCOL": "tcp",
        **dict.fromkeys(("SGLANG_HOST_IP", "HOST_IP", "MC_TCP_BIND_ADDRESS", "MC_RDMA_BIND_ADDRESS"), "127.0.0.1"),
        "SGLANG_USE_CPU_ENGINE": "1",
        "SGLANG_DISABLED_MODEL_ARCHS": ",".join(each.stem for each in models if each.stem not in _KEPT_MODELS),
        "SGLANG_DISAGG_PREFILL_EARLY_SEND_CACHED_PREFIX": "0",  # that path makes a CUDA event
        "SGLANG_DISAGGREGATION_WAITING_TIMEOUT": "20",
    }  # fmt: skip


def server_command(port, role, pool, flags, model, planted, context=1024, launcher="launch.py"):
    """`model` is one of the rig's, or a path. The `launcher` is used if anything is planted."""
    command = [RIG / "bin/python", *([SOURCES / launcher] if planted else ["-m", "sglang.launch_server"])]
    command += [
        "--model-path",
        RIG / "models" / model,
        *([] if Path(model).name in ("real", "worded") else ["--skip-tokenizer-init"]),
    ]
    command += ["--device", "cpu", "--attention-backend", "torch_native", "--dtype", "float32", "--sleep-on-idle"]
    command += ["--grammar-backend", "none", "--sampling-backend", "pytorch", "--random-seed", 0]
    command += ["--host", "127.0.0.1", "--port", port]
    if "--dp-size" not in flags:  # replicas need one each
        command += ["--nccl-port", port + 1]
    command += ["--context-length", context, "--max-total-tokens", pool, "--max-running-requests", 8]
    if role in ("prefill", "decode"):
        command += ["--disaggregation-mode", role, "--disaggregation-transfer-backend", "mooncake"]
        command += ["--disaggregation-bootstrap-port", port + 2, "--num-reserved-decode-tokens", 16]
        # The default backup pins host memory through CUDA.
        if role == "decode":
            command += ["--disaggregation-decode-retraction-backup", "cpu_tensor"]
    return [*command, *flags]


class Server:
    """Its capture is `folder / name`, unless `capture` is None. A name that starts with a role gives it that role."""

    def __init__(self, folder, name, release, pool, *flags, model="tiny", plants=None, capture=(), env=None, **options):
        self.port = next(_ports)
        self.log = Path(folder, f"{name}.log")
        command = server_command(self.port, name.partition("-")[0], pool, flags, model, bool(plants), **options)
        if capture is not None:
            recording = ["--key-file", Path(folder, "key"), "--tenant-pattern", "^([a-z]+)-", *capture]
            recording += os.environ.get("RIG_CAPTURE_OPTIONS", "").split()  # to run any scenario under the guard
            command = [*CLI, "capture", "-o", Path(folder, name), *recording, "--", *command]
        # Asked for with more ranks than memory nodes, and used only with compiled ops.
        ranks = {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"} if {"--tp-size", "--pp-size", "--dp-size"} & set(flags) else {}
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                list(map(str, command)),
                env=environment(release) | ranks | {"RIG_PLANTS": json.dumps(plants)} | (env or {}),
                stdout=log,
                stderr=log,
            )

    def is_up(self):
        assert self.process.poll() is None, self.log.read_text()[-6000:]
        return "fired up and ready" in self.log.read_text()

    def open(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            f"http://127.0.0.1:{self.port}{path}", data, {"Content-Type": "application/json"}
        )
        try:
            return _DIRECT.open(request, timeout=300)
        except urllib.error.HTTPError as refusal:
            return refusal

    def post(self, path, body=None):
        with self.open(path, body) as response:
            text = response.read()
        return {"status": response.status} | (json.loads(text) if text.startswith(b"{") else {})


@contextlib.contextmanager
def serving(*servers):
    wait_for(lambda: all(server.is_up() for server in servers), 600)
    yield
    for server in servers:
        # Each takes a turn of its loop. With overlap, the last batch needs two more turns, and the results that come
        # late are handed over in the idle turn after those.
        for _ in range(4):
            server.post("/server_info")
        server.process.send_signal(signal.SIGINT)
    for server in servers:
        server.process.wait(120)


def generation(name, prompt, new, **more):
    sampling = {"temperature": 0, "max_new_tokens": new, "ignore_eos": not isinstance(prompt, str)}
    return {
        "rid": name,
        "text" if isinstance(prompt, str) else "input_ids": prompt,
        "sampling_params": sampling,
        **more,
    }


def routed(prefill, body):
    """What the router adds before it sends one body to both servers."""
    return body | {"bootstrap_host": "127.0.0.1", "bootstrap_port": prefill.port + 2, "bootstrap_room": next(_rooms)}


def ask_both(prefill, decode, body):
    with ThreadPoolExecutor(2) as clients:
        return list(clients.map(Server.post, (prefill, decode), ["/generate"] * 2, [routed(prefill, body)] * 2))[1]
