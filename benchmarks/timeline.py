"""How long the timeline takes to draw at a million events, against matplotlib drawing one image of its size."""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import kvforensics
from benchmarks.paging import SimulatedPool
from benchmarks.recording import CaptureWriter
from benchmarks.simulation import Simulation, evenly_spaced
from benchmarks.traffic import BLOCK, Arrival
from kvforensics.events.model import Event, Kind
from kvforensics.plots.style import WIDTH, Picture

_EVENTS_A_REQUEST = 11
_SECONDS = 3600
_TENANTS = 40
_LEAKS = 30


def arrivals(count: int) -> list[Arrival]:
    """Short chats, each of which starts with its tenant's system prompt."""
    rng = np.random.default_rng(0)
    prompts = rng.integers(BLOCK + 1, 3 * BLOCK, count)
    answers = rng.integers(20, 120, count)
    tenants = rng.zipf(1.5, count) % _TENANTS
    return [
        Arrival(index * _SECONDS / count, prompt, answer, [tenant, 2 * index + _TENANTS, 2 * index + _TENANTS + 1])
        for index, (prompt, answer, tenant) in enumerate(np.column_stack([prompts, answers, tenants]).tolist())
    ]


def record(traffic: list[Arrival], folder: Path, leaks: int) -> int:
    """Returns the number of events."""
    recording = CaptureWriter(folder)

    def emit(event: Event) -> None:
        if event.kind == Kind.REQUEST:
            event.info["tenant"] = f"t{traffic[event.request - 1].blocks[0]}"
        recording(event)

    for _ in Simulation([SimulatedPool(emit, "kv")], [], evenly_spaced(leaks, len(traffic))).run(traffic):
        pass
    return recording.close()


def baseline() -> None:
    figure = Picture(figsize=(WIDTH, 5))
    figure.subplots().imshow(np.random.default_rng(0).integers(0, 8, (470, 1050)), aspect="auto")
    figure.png()


def seconds(work: Callable[[], object]) -> tuple[float, float]:
    """On the wall, and of the processor."""
    wall = time.perf_counter()
    processor = time.process_time()
    work()
    return time.perf_counter() - wall, time.process_time() - processor


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=1_000_000, help="at least")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        events = record(arrivals(arguments.events // _EVENTS_A_REQUEST), Path(folder), _LEAKS)
        kvforensics.open(folder, trace=False)  # so that neither of the next two pays for compiling
        opened = []
        checking = seconds(lambda: kvforensics.open(folder, trace=False))
        tracing = seconds(lambda: opened.append(kvforensics.open(folder)))
    [capture] = opened
    if len(capture.findings) < _LEAKS:
        sys.exit(f"planted {_LEAKS} leaks, but found {len(capture.findings)}")
    size = sum(column.nbytes for column in capture.analysis.streams[0].change_log(1)) / 2**20
    print(f"{events:,} events, {len(capture.requests):,} requests, {len(capture.findings):,} findings")
    print(f"open: {checking[0]:.1f} s ({checking[1]:.1f} s CPU) without the trace")
    print(f"      {tracing[0]:.1f} s ({tracing[1]:.1f} s CPU) with it, which takes {size:.0f} MiB")

    first = seconds(lambda: kvforensics.timeline(capture).png())
    print(f"the first timeline, imports included: {first[0]:.2f} s ({first[1]:.2f} s CPU); target: 2 s")
    pictures: dict[str, Callable[[], object]] = {
        "baseline": baseline,
        "opening view": lambda: kvforensics.timeline(capture).png(),
        "last finding": lambda: kvforensics.timeline(capture, finding=capture.findings.index[-1]).png(),
        "whole capture": lambda: kvforensics.timeline(capture, whole=True).png(),
    }
    runs = [[seconds(draw) for draw in pictures.values()] for _ in range(arguments.repeats)]
    medians = [
        [statistics.median(run[index][clock] for run in runs) for clock in (0, 1)] for index in range(len(pictures))
    ]
    for name, (wall, processor) in zip(pictures, medians, strict=True):
        print(f"{name:14} {wall:.2f} s ({processor:.2f} s CPU), ratio {processor / medians[0][1]:.1f}")


if __name__ == "__main__":
    main()
