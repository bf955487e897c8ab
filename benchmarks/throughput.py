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

from benchmarks import pairs, table
from tests.engines.isolation import isolated
from tests.engines.sglang.servers import Server, serving

_TURN_SECONDS = 0.05
_BASELINE, _RECORDED = "unrecorded", "recorded"
_FLAGS = {_BASELINE: [], "unrecorded again": [], _RECORDED: [], "canary": ["--kv-canary", "log"]}


class Contender:
    """A server with all its processes, the collector among them."""

    def __init__(self, server: Server) -> None:
        root = psutil.Process(server.process.pid)
        self.server, self._processes = server, [root, *root.children(recursive=True)]
        self._collectors = [each for each in self._processes if "kvforensics.collector" in each.cmdline()]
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
            [sum(sum(each.cpu_times()[:4]) for each in part) for part in (self._processes, self._collectors)]
        )

    def turn(self, reply: Future) -> None:
        started = time.perf_counter()
        self.resume()
        wait([reply], _TURN_SECONDS)
        self.suspend()
        self.seconds[-1] += time.perf_counter() - started


def _ask(server: Server, body: dict[str, Any]) -> None:
    with server.open("/generate", body) as response:
        if response.status != 200:
            raise RuntimeError(response.read())
        response.read()


def _round(contenders: list[Contender], body: dict[str, Any], chance: np.random.Generator) -> None:
    before = [each.cpu() for each in contenders]
    with ThreadPoolExecutor(len(contenders)) as clients:
        replies = {each: clients.submit(_ask, each.server, body) for each in contenders}
        for each in contenders:
            each.seconds.append(0.0)
        while busy := [each for each in contenders if not replies[each].done()]:
            for each in chance.permutation(busy):
                each.turn(replies[each])
    for each, cpu in zip(contenders, before, strict=True):
        replies[each].result()
        each.cpu_seconds.append(each.cpu() - cpu)


def compete(folder: str, rounds: int, batch: int, prompt: int, answer: int) -> dict[str, list[list[float]]]:
    common = ["--max-running-requests", batch, "--skip-server-warmup"]
    options = {"model": "real", "plants": {"stand_ins.streams": {}}}  # the canary needs those
    servers = [
        Server(folder, name, "1.0.1", 4096, *common, *flags, capture=() if name == _RECORDED else None, **options)
        for name, flags in _FLAGS.items()
    ]
    chance, sampling = np.random.default_rng(0), {"temperature": 0, "max_new_tokens": answer, "ignore_eos": True}
    with serving(*servers):
        contenders = [Contender(server) for server in servers]
        for each in contenders:
            each.suspend()
        for _ in range(1 + rounds):
            prompts = chance.integers(100, 40_000, (batch, prompt)).tolist()
            _round(contenders, {"input_ids": prompts, "sampling_params": sampling}, chance)
        for each in contenders:
            each.resume()
    results = dict(zip(_FLAGS, contenders, strict=True))
    if "kvforensics: CLEAN" not in (log := results[_RECORDED].server.log.read_text()):
        sys.exit(f"{log[-3000:]}\nthe requests were not all recorded and found clean")
    # The first round warmed them up.
    return {name: np.column_stack([each.seconds, each.cpu_seconds])[1:].T.tolist() for name, each in results.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--prompt", type=int, default=16, help="tokens")
    parser.add_argument("--answer", type=int, default=16, help="tokens")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        results = isolated(compete, folder, arguments.rounds, arguments.batch, arguments.prompt, arguments.answer)
    tokens, (baseline, baseline_cpu, _) = arguments.rounds * arguments.batch * arguments.answer, results[_BASELINE]
    table.show(
        [
            {
                "Server": name,
                "Output tokens a second": f"{tokens / sum(seconds):.1f}",
                "Extra time (95% interval)": pairs.overhead(seconds, baseline) * (name != _BASELINE),
                "Extra CPU time, all processes": pairs.overhead(cpu, baseline_cpu) * (name != _BASELINE),
                "Of which the collector": f"{sum(collector) / sum(baseline_cpu):.1%}" * (name == _RECORDED),
            }
            for name, (seconds, cpu, collector) in results.items()
        ]
    )
    print(f"{arguments.rounds} rounds of {arguments.batch} requests. Target: under 2% of extra time when recorded.")


if __name__ == "__main__":
    # By its name, which `isolated` needs.
    from benchmarks import throughput

    throughput.main()
