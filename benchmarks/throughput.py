"""What recording costs SGLang's throughput on a CPU with a real model, beside SGLang's own canary.

In a round, every server gets the same batch. They take turns of 50 ms, the others being suspended, and each is
charged the wall time of its own turns. A second unrecorded server shows how far apart two equal servers come out.
"""

import argparse
import sys
import tempfile
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import numpy as np
import psutil

from benchmarks import reporting
from tests.engines.isolation import isolated
from tests.engines.sglang.servers import Server, serving

_TURN_SECONDS = 0.05
_BASELINE = "unrecorded"
_RECORDED = "recorded"
_FLAGS = {_BASELINE: [], "unrecorded again": [], _RECORDED: [], "canary": ["--kv-canary", "log"]}


class TimedServer:
    """A server with all its processes, the collector among them."""

    def __init__(self, server: Server) -> None:
        root = psutil.Process(server.process.pid)
        self.server = server
        self._processes = [root, *root.children(recursive=True)]
        self._collectors = [process for process in self._processes if "kvforensics.collector" in process.cmdline()]
        self.seconds: list[float] = []
        self.cpu_seconds: list[np.ndarray] = []

    def suspend(self) -> None:
        for process in self._processes:
            process.suspend()

    def resume(self) -> None:
        for process in self._processes:
            process.resume()

    def cpu(self) -> np.ndarray:
        """Seconds so far: of all its processes, and of the collector."""
        return np.array(
            [sum(sum(process.cpu_times()[:4]) for process in part) for part in (self._processes, self._collectors)]
        )

    def run_time_slice(self, reply: Future) -> None:
        started = time.perf_counter()
        self.resume()
        wait([reply], _TURN_SECONDS)
        self.suspend()
        self.seconds[-1] += time.perf_counter() - started


def _generate(server: Server, body: dict[str, Any]) -> None:
    with server.open("/generate", body) as response:
        if response.status != 200:
            raise RuntimeError(response.read())
        response.read()


def _round(timed_servers: list[TimedServer], body: dict[str, Any], rng: np.random.Generator) -> None:
    before = [timed.cpu() for timed in timed_servers]
    with ThreadPoolExecutor(len(timed_servers)) as clients:
        replies = {timed: clients.submit(_generate, timed.server, body) for timed in timed_servers}
        for timed in timed_servers:
            timed.seconds.append(0.0)
        while busy := [timed for timed in timed_servers if not replies[timed].done()]:
            for timed in rng.permutation(busy):
                timed.run_time_slice(replies[timed])
    for timed, cpu in zip(timed_servers, before, strict=True):
        replies[timed].result()
        timed.cpu_seconds.append(timed.cpu() - cpu)


def run_rounds(folder: str, rounds: int, batch: int, prompt: int, answer: int) -> dict[str, list[list[float]]]:
    common = ["--max-running-requests", batch, "--skip-server-warmup"]
    options = {"model": "real", "plants": {"stand_ins.streams": {}}}  # the canary needs those
    servers = [
        Server(folder, name, "1.0.1", 4096, *common, *flags, capture=() if name == _RECORDED else None, **options)
        for name, flags in _FLAGS.items()
    ]
    rng = np.random.default_rng(0)
    sampling = {"temperature": 0, "max_new_tokens": answer, "ignore_eos": True}
    with serving(*servers):
        timed_servers = [TimedServer(server) for server in servers]
        for timed in timed_servers:
            timed.suspend()
        for _ in range(1 + rounds):
            prompts = rng.integers(100, 40_000, (batch, prompt)).tolist()
            _round(timed_servers, {"input_ids": prompts, "sampling_params": sampling}, rng)
        for timed in timed_servers:
            timed.resume()
    results = dict(zip(_FLAGS, timed_servers, strict=True))
    if "kvforensics: CLEAN" not in (log := results[_RECORDED].server.log.read_text()):
        sys.exit(f"{log[-3000:]}\nthe requests were not all recorded and found clean")
    # The first round warmed them up.
    return {name: np.column_stack([timed.seconds, timed.cpu_seconds])[1:].T.tolist() for name, timed in results.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--prompt", type=int, default=16, help="tokens")
    parser.add_argument("--answer", type=int, default=16, help="tokens")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        results = isolated(run_rounds, folder, arguments.rounds, arguments.batch, arguments.prompt, arguments.answer)
    tokens = arguments.rounds * arguments.batch * arguments.answer
    (baseline, baseline_cpu, _) = results[_BASELINE]
    reporting.print_table(
        [
            {
                "Server": name,
                "Output tokens a second": f"{tokens / sum(seconds):.1f}",
                "Extra time (95% interval)": reporting.overhead(seconds, baseline) if name != _BASELINE else "",
                "Extra CPU time, all processes": reporting.overhead(cpu, baseline_cpu) if name != _BASELINE else "",
                "Of which the collector": f"{sum(collector) / sum(baseline_cpu):.1%}" if name == _RECORDED else "",
            }
            for name, (seconds, cpu, collector) in results.items()
        ]
    )
    print(f"{arguments.rounds} rounds of {arguments.batch} requests. Target: under 2% of extra time when recorded.")


if __name__ == "__main__":
    # By its name, which `isolated` needs.
    from benchmarks import throughput

    throughput.main()
