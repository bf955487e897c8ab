"""How long `kvforensics analyze` takes, against the least that numpy needs to stamp and compare as many slots."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import traffic
from benchmarks.fingerprints import FingerprintingSink
from benchmarks.paging import PAGE, PAGES, SimulatedPool
from benchmarks.recording import CaptureWriter
from benchmarks.simulation import Simulation, evenly_spaced
from kvforensics.events.runs import Array

_LEAKS = 3
_PAGES_A_REQUEST = 200
# A process's own `ru_maxrss` would start from that of the simulation, which started it.
_MEASURED = """
import re, resource, kvforensics.cli.main
kvforensics.cli.main.main()
own = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
print(own, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def baseline_seconds(tokens: int) -> float:
    """Put an id and a writer in each slot, a request's worth of scattered pages at a time, and compare the ids."""
    contexts = np.zeros((PAGES, PAGE), np.uint64)
    writers = np.zeros((PAGES, PAGE), np.int32)
    tables = np.random.default_rng(0).permutation(PAGES).reshape(-1, _PAGES_A_REQUEST)
    wanted = np.arange(_PAGES_A_REQUEST * PAGE, dtype=np.uint64).reshape(-1, PAGE)
    started = time.perf_counter()
    for number in range(tokens // wanted.size):
        table = tables[number % len(tables)]
        contexts[table] = wanted
        writers[table] = number
        if not (contexts[table] == wanted).all():
            raise AssertionError
    return time.perf_counter() - started


def record(arrivals: list[traffic.Arrival], folder: Path, nodes: int = 1, pages: int = PAGES) -> Simulation:
    """One capture with a prefill and a decode pool, or a capture for each of several nodes, with clocks that differ."""
    in_transit: dict[str, Array] = {}
    if nodes == 1:
        recordings = [CaptureWriter(folder / "node", tensors="fingerprints")]
        sink = FingerprintingSink(recordings[0], in_transit)
        pools = [SimulatedPool(sink, name, number, pages) for number, name in enumerate(("prefill", "decode"), 1)]
    else:
        names = [f"{'prefill' if index < nodes // 2 else 'decode'}-{index + 1:03}" for index in range(nodes)]
        recordings = [
            CaptureWriter(folder / name, clock_error=(index % 5 - 2) * 90, tensors="fingerprints")
            for index, name in enumerate(names)
        ]
        pools = [
            SimulatedPool(FingerprintingSink(recording, in_transit), name.split("-")[0], pages=pages)
            for recording, name in zip(recordings, names, strict=True)
        ]
    simulation = Simulation(pools[: len(pools) // 2], pools[len(pools) // 2 :], evenly_spaced(_LEAKS, len(arrivals)))
    for _ in simulation.run(arrivals):
        pass
    for recording in recordings:
        recording.close()
    return simulation


class Timed(NamedTuple):
    seconds: float
    memory: float  # the peak of the command's own process, in MiB
    worker_memory: float
    printed: Any


def timed(*arguments: object, cache: Path) -> Timed:
    command = [sys.executable, "-c", _MEASURED, *map(str, arguments), "--json"]
    started = time.perf_counter()
    process = subprocess.run(command, stdout=subprocess.PIPE, env=os.environ | {"XDG_CACHE_HOME": str(cache)})
    seconds = time.perf_counter() - started
    (printed, peaks) = process.stdout.splitlines()
    return Timed(seconds, *(int(kib) / 1024 for kib in peaks.split()), json.loads(printed))


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=149_000_000, help="of made-up traffic")
    parser.add_argument("--trace", type=Path, help="replay this trace, in Mooncake's format, instead")
    parser.add_argument("--times", type=int, default=1, help="so many times over, one after another")
    parser.add_argument("--longest", type=int, help="give one request in the middle a prompt of so many tokens")
    parser.add_argument("--nodes", type=int, default=1, help="spread it over so many captures, half of them decode's")
    parser.add_argument("--repeats", type=int, default=3)
    return parser.parse_args()


def main() -> None:
    arguments = _arguments()
    arrivals = traffic.read(arguments.trace) if arguments.trace else traffic.synthetic(arguments.tokens)
    arrivals = traffic.repeated(arrivals, arguments.times)
    if arguments.longest:
        arrivals[len(arrivals) // 2] = traffic.lengthened(arrivals[len(arrivals) // 2], arguments.longest)
    tokens = sum(arrival.prompt + arrival.answer for arrival in arrivals)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name, "captures")
        cache = Path(name, "cache")
        simulation = record(arrivals, folder, arguments.nodes)
        size = sum(path.stat().st_size for path in folder.glob("*/*")) / 2**20
        paths = sorted(folder.iterdir())
        print(f"{len(arrivals):,} requests, {tokens:,} tokens, {simulation.steps:,} steps; {size:,.0f} MiB of captures")
        baselines = []
        runs = []
        for _ in range(arguments.repeats):
            baselines.append(statistics.median(baseline_seconds(tokens) for _ in range(3)))
            runs.append(timed("analyze", *paths, cache=cache))
        answer = timed("explain", f"r{len(arrivals) // 3}", *paths, cache=cache)
    for summary in (run.printed for run in runs):
        named = {(found["reader"]["request"], found["writer"]["request"]) for found in summary["findings"]}
        if named != simulation.planted or summary["coverage"]["gaps"] or summary["coverage"]["unverified"]:
            sys.exit(f"planted {simulation.planted}, but analyze named {named}, or left something unverified")
    baseline = statistics.median(baselines)
    seconds = statistics.median(run.seconds for run in runs)
    memory = max(run.memory for run in runs)
    print(f"analyze  {seconds:.2f} s, {memory:.0f} MiB; found exactly the {len(simulation.planted)} planted leaks")
    if arguments.nodes > 2:
        print(f"workers  {max(run.worker_memory for run in runs):.0f} MiB at most")
    print(f"explain  {answer.seconds:.2f} s after that, for one request")
    print(f"baseline {baseline:.2f} s")
    print(f"ratio    {seconds / baseline:.1f} (target: 20, within 1024 MiB)")


if __name__ == "__main__":
    main()
