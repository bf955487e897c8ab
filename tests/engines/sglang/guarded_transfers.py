"""Prefill and decode servers under the guard. Each scenario is run by `servers.isolated`, and returns the replies."""

import contextlib
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.engines.sglang.incident import GUARD
from tests.engines.sglang.scenarios import prompt
from tests.engines.sglang.servers import Server, environment, generation, routed, serving
from tests.support import CLI

STRICT = GUARD[0], "strict", *GUARD[1:]
NEW_TOKENS = 5
_FAULTY_ROOM = 2**62 + 1
_PEER_PORT = 32001
# The chunks have 48 tokens. Each retry follows its fault.
AT_ONCE = {f"c-{index}": prompt("shared", 32) + prompt(index, 30 * index) for index in range(1, 5)}
IN_TURN = {
    "a-token": prompt("a-token", 40),
    "b-token": prompt("b-token", 40),
    "b-token-retry": prompt("b-token", 40),
    "a-pages": prompt("a-pages", 40),
    "b-pages": prompt("b-pages", 40),
    "b-pages-retry": prompt("b-pages", 40),
    "b-chunk": prompt("b-chunk", 90),
    "b-chunk-retry": prompt("b-chunk", 90),
    "a-again": prompt("a-token", 40),
}


@contextlib.contextmanager
def _one_collector(folder, release):
    """Yields the environment that `capture` gives a script which starts both servers."""
    script = "import json, os; print(json.dumps(dict(os.environ)), flush=True); open(0).read()"
    options = "-o", Path(folder, "both"), "--tenant-pattern", "^([a-z]+)-", *STRICT
    command = [*CLI, "capture", *options, "--", sys.executable, "-c", script]
    with subprocess.Popen(command, env=environment(release), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as capture:
        yield json.loads(capture.stdout.readline())


def faults(folder, release, backend, collectors, *prefill_flags):
    """Under strict, with the servers' warm-up. Returns both sides' replies to each request."""
    plants = {"transfer_plants.nixl_in_host_memory": {}} if backend == "nixl" else {}
    plants["transfer_plants.stale_pages"] = {"backend": backend, "room": _FAULTY_ROOM, "ranks": [0, 1]}
    plants["transfer_plants.late_first_token"] = {"reader": "b-token"}
    plants["transfer_plants.stale_prefix"] = {"reader": "b-chunk", "writer": "a-token", "length": 20}
    # So long that a decode server which is not told of a failure fails the test.
    env = {"UCX_TLS": "tcp,self", "SGLANG_DISAGGREGATION_WAITING_TIMEOUT": "3000"}
    env["SGLANG_DISAGG_PREFILL_EARLY_SEND_CACHED_PREFIX"] = str(int(release == "1.0.1"))  # the others need CUDA for it
    common = "--chunked-prefill-size", 48, "--disaggregation-transfer-backend", backend

    with contextlib.ExitStack() as stack:
        given = stack.enter_context(_one_collector(folder, release)) if collectors == 1 else None

        def server(role, peer_option, *flags):
            capture = None if given else [*STRICT, peer_option, f"127.0.0.1:{_PEER_PORT}"]
            log = {"log_bytes": {"path": f"{folder}/decode.kv"}} if role == "decode" else {}
            options = {"plants": plants | log, "capture": capture, "env": (given or {}) | env}
            return Server(folder, role, release, 1024, *common, *flags, **options)

        prefill = server("prefill", "--listen", *prefill_flags)
        decode = server("decode", "--peer")

        def ask(name, tokens, new=NEW_TOKENS):
            body = routed(prefill, generation(name, tokens, new))
            body |= {"bootstrap_room": _FAULTY_ROOM} if name == "b-pages" else {}
            with ThreadPoolExecutor(2) as clients:
                sides = clients.map(Server.post, (prefill, decode), ["/generate"] * 2, [body] * 2)
                return name, dict(zip(("prefill", "decode"), sides, strict=True))

        with serving(prefill, decode), ThreadPoolExecutor(len(AT_ONCE)) as clients:
            replies = dict(clients.map(ask, AT_ONCE, AT_ONCE.values()))
            replies |= map(ask, IN_TURN, IN_TURN.values())
            replies |= [ask("a-no-step", IN_TURN["a-token"], 1)]
            replies["health"] = {"prefill": prefill.post("/health_generate"), "decode": decode.post("/health_generate")}
    return replies
