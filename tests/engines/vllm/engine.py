"""Real vLLM on a CPU under `kvforensics capture`: a script that uses `LLM`, or `vllm serve`."""

import contextlib
import itertools
import json
import os
import re
import signal
import subprocess
import urllib.error
import urllib.request
from pathlib import Path
from typing import NamedTuple

import kvforensics
from tests.engines.isolation import isolated
from tests.support import CLI, QUIET, ROOT, wait_for

RIG = ROOT / ".rigs/vllm"
SOURCES = Path(__file__).parent / "rig"
MODELS = RIG / "models"
NEWEST = "0.36.0"
NEW = "0.35.0"
OLD = "0.29.0"
LEGACY = "0.29.0 legacy"
OPTIONS = {"dtype": "float32", "enforce_eager": True, "block_size": 16, "enable_prefix_caching": True, "seed": 0}
OPTIONS |= {"max_model_len": 192, "max_num_seqs": 8, "max_num_batched_tokens": 48, "kv_cache_memory_bytes": 1 << 26}
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_ports = itertools.count(32000, 10)


def environment(release, account="/dev/null", plants=None):
    """`release` is a version, and then "legacy" for the older model runner."""
    version = release.split()[0]
    return os.environ | QUIET | {
        "PYTHONPATH": f"{SOURCES / 'site'}:{RIG / 'releases' / version}",
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONWARNINGS": "ignore",
        "RIG_PLANTS": json.dumps({"account.scheduling": {}} | (plants or {})),
        "RIG_ACCOUNT": str(account),
        "OMP_NUM_THREADS": "1",
        "TRITON_INTERPRET": "1",  # the model runner's own kernels
        "CUDA_VISIBLE_DEVICES": "",  # empty, it keeps Triton enabled without a driver
        "HF_HUB_OFFLINE": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
        "RAY_USAGE_STATS_ENABLED": "0",
        "VLLM_CACHE_ROOT": str(RIG / "cache" / version),  # releases would overwrite what each other has inspected
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        **({"VLLM_USE_V2_MODEL_RUNNER": "0" if release == LEGACY else "1"} if version == OLD else {}),
    }  # fmt: skip


def captured(folder, name, options=()):
    return [*CLI, "capture", "-o", Path(folder, name), "--key-file", Path(folder, "key"), *options, "--"]


class Run(NamedTuple):
    folder: Path
    name: str

    @property
    def capture(self):
        return kvforensics.open(self.folder / self.name)

    @property
    def log(self):
        return (self.folder / f"{self.name}.log").read_text()

    @property
    def replies(self):
        return json.loads((self.folder / f"{self.name}.replies").read_text())

    def noted(self, what=None):
        """What the engine did, by its own account: all kinds of thing, or the details of one."""
        lines = [json.loads(line) for line in (self.folder / f"{self.name}.account").read_text().splitlines()]
        return [line for line in lines if line["what"] == what] if what else {line["what"] for line in lines}


def run_script(folder, name, release, plants, env, capture, program):
    command = [*captured(folder, name, capture), RIG / "bin/python", SOURCES / program, f"{folder}/{name}.plan"]
    with open(f"{folder}/{name}.log", "w") as log:
        settings = environment(release, f"{folder}/{name}.account", plants) | env
        return subprocess.run(list(map(str, command)), env=settings, stdout=log, stderr=log).returncode


def script(
    folder,
    release,
    rounds,
    model="tiny",
    blocks=14,
    name="llm",
    plants=None,
    env=None,
    capture=(),
    in_process=True,
    program="serve_plan.py",
    **options,
):
    """Serve the rounds with `LLM(**options)`. A round is requests, a batch, another call, or a link to change."""
    options = OPTIONS | {"model": str(MODELS / model), "num_gpu_blocks_override": blocks} | options
    plan = {"options": options, "rounds": rounds, "replies": f"{folder}/{name}.replies"}
    (folder / f"{name}.plan").write_text(json.dumps(plan))
    env = {"VLLM_ENABLE_V1_MULTIPROCESSING": str(int(not in_process))} | (env or {})
    run = Run(folder, name)
    assert isolated(run_script, folder, name, release, plants, env, capture, program) == 0, run.log[-8000:]
    return run


def server_command(port, release, model, blocks, **options):
    """`model` is one of the rig's, or a path."""
    command = [RIG / "bin/python", RIG / "releases" / release.split()[0] / "bin/vllm", "serve", MODELS / model]
    options = OPTIONS | {"host": "127.0.0.1", "port": port, "num_gpu_blocks_override": blocks} | options
    for option, value in options.items():
        flag = ("--no-" if value is False else "--") + option.replace("_", "-")
        command += (
            [flag] if isinstance(value, bool) else [flag, json.dumps(value) if isinstance(value, dict) else value]
        )
    return command


class Server:
    """For use within `isolated`. Its capture is `folder / name`, unless `capture` is None."""

    def __init__(self, folder, name, release, model="tiny", blocks=14, plants=None, env=None, capture=(), **options):
        self.port = next(_ports)
        self.run = Run(Path(folder), name)
        command = server_command(self.port, release, model, blocks, **options)
        if capture is not None:
            command = [*captured(folder, name, ["--tenant-header", "X-Tenant", *capture]), *command]
        with open(f"{folder}/{name}.log", "w") as log:
            settings = environment(release, f"{folder}/{name}.account", plants) | (env or {})
            self.process = subprocess.Popen(list(map(str, command)), env=settings, stdout=log, stderr=log)

    def is_up(self):
        assert self.process.poll() is None, self.run.log[-8000:]
        with contextlib.suppress(OSError):
            return _DIRECT.open(f"http://127.0.0.1:{self.port}/health", timeout=5).status == 200

    def is_idle(self):
        metrics = _DIRECT.open(f"http://127.0.0.1:{self.port}/metrics", timeout=60).read().decode()
        return not re.search(r"^vllm:num_requests_(running|waiting)\{.*\} [1-9]", metrics, re.MULTILINE)

    def _send(self, path, body, headers):
        headers = {"Content-Type": "application/json"} | {
            f"X-{name.replace('_', '-')}": value for name, value in headers.items()
        }
        request = urllib.request.Request(f"http://127.0.0.1:{self.port}{path}", json.dumps(body).encode(), headers)
        return _DIRECT.open(request, timeout=300)

    def exchange(self, path, body, **headers):
        """The status and the body, of an error too."""
        try:
            response = self._send(path, body, headers)
        except urllib.error.HTTPError as refusal:
            response = refusal
        with response:
            return response.status, response.read().decode()

    def open(self, path, body, **headers):
        try:
            return self._send(path, body, headers)
        except urllib.error.HTTPError as refusal:
            raise AssertionError(f"{refusal.read()}\n{self.run.log[-6000:]}") from None

    def post(self, path, body, **headers):
        with self.open(path, body, **headers) as response:
            return json.loads(response.read() or "{}")


@contextlib.contextmanager
def serving(*servers):
    wait_for(lambda: all(server.is_up() for server in servers), 600)
    yield
    for server in servers:
        server.process.send_signal(signal.SIGTERM)
    for server in servers:
        server.process.wait(120)
