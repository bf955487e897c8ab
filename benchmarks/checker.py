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

import numpy as np

from benchmarks import traffic
from benchmarks.simulation import PAGE, PAGES, Simulation, evenly
from kvforensics.collector.ingest import Ingest, SourceIngest
from kvforensics.events.model import Event
from kvforensics.events.settings import Settings
from kvforensics.store.layout import FIRST_SEGMENT
from kvforensics.store.writer import SegmentWriter

_LEAKS = 3
_PAGES_A_REQUEST = 200


def baseline_seconds(tokens: int) -> float:
    """Put an id and a writer in each slot, a request's worth of scattered pages at a time, and compare the ids."""
    contexts, writers = np.zeros((PAGES, PAGE), np.uint64), np.zeros((PAGES, PAGE), np.int32)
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


def record(arrivals: list[traffic.Arrival], folder: Path) -> Simulation:
    writer = SegmentWriter(folder / FIRST_SEGMENT)
    ingest = Ingest(Settings(tensors="none"), writer.append)
    ingest.start({"origin": "benchmark"})
    source = SourceIngest(ingest, {"engine": "simulation"})

    def emit(event: Event) -> None:
        source.feed(event)
        if writer.crowded:
            writer.commit()

    simulation = Simulation(emit, faulty=evenly(_LEAKS, len(arrivals)))
    for _ in simulation.run(arrivals):
        pass
    source.close()
    writer.close()
    return simulation


def analyze(folder: Path) -> tuple[float, float, set[tuple[str, str]]]:
    """Seconds and peak MiB of the whole command, and the readers and writers that it names."""
    started = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "kvforensics", "analyze", folder, "--json"], stdout=subprocess.PIPE
    )
    assert process.stdout is not None
    findings = json.load(process.stdout)["findings"]
    usage = os.wait4(process.pid, 0)[2]
    named = {(each["reader"]["request"], each["writer"]["request"]) for each in findings}
    return time.perf_counter() - started, usage.ru_maxrss / 1024, named


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=149_000_000, help="of made-up traffic")
    parser.add_argument("--trace", type=Path, help="replay this trace, in Mooncake's format, instead")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    arrivals = traffic.read(arguments.trace) if arguments.trace else traffic.made_up(arguments.tokens)
    tokens = sum(each.prompt + each.answer for each in arrivals)
    with tempfile.TemporaryDirectory() as name:
        simulation = record(arrivals, Path(name))
        size = (Path(name) / FIRST_SEGMENT).stat().st_size / 2**20
        print(
            f"{len(arrivals):,} requests, {tokens:,} tokens, {simulation.steps:,} steps; a capture of {size:,.0f} MiB"
        )
        runs = [(baseline_seconds(tokens), *analyze(Path(name))) for _ in range(arguments.repeats)]
    baseline, seconds, memory = (statistics.median(run[column] for run in runs) for column in range(3))
    if any(named != simulation.planted for *_, named in runs):
        sys.exit(f"planted {simulation.planted}, but analyze named {runs[0][3]}")
    print(f"analyze  {seconds:.2f} s, {memory:.0f} MiB; found exactly the {len(simulation.planted)} planted leaks")
    print(f"baseline {baseline:.2f} s")
    print(f"ratio    {seconds / baseline:.1f} (target: 20, within 1024 MiB)")


if __name__ == "__main__":
    main()
