"""What ten times the leaks and the gaps cost the collector, `analyze` and `tenants`, against a clean twin."""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

import kvforensics
from benchmarks import reporting
from benchmarks.decoding import DecodingEngine
from benchmarks.feeding import Feeder, reader_and_writer
from benchmarks.frames import FrameBuilder
from kvforensics.events.gap_reasons import gap_info
from kvforensics.events.model import Event, Kind

_SLOT_BYTES = 56 << 10
_FIRST_FAULT = 100  # the step by which some request has ended, and left its KV


class Cost(NamedTuple):
    """CPU seconds."""

    collector: float
    analyze: float
    tenants: float


def _fault_steps(count: int, steps: int) -> set[int]:
    return set(np.linspace(_FIRST_FAULT, steps, count, endpoint=False).astype(int).tolist())


def _with_gaps(engine: DecodingEngine, steps: int, gaps: set[int], emit: Callable[[Event], None]) -> Iterator[None]:
    for _ in engine.run(steps):
        if engine.steps in gaps:
            emit(Event(Kind.GAP, step=engine.steps, info=gap_info("a hook failed")))
        yield


def cost(steps: int, batch: int, leaks: int, gaps: int) -> Cost:
    """Each leak is a stale table entry, which its request goes on reading until it ends."""
    builder = FrameBuilder(_SLOT_BYTES)
    engine = DecodingEngine(builder.emit, _fault_steps(leaks, steps), batch)
    first, *rest = builder.frames(engine, _with_gaps(engine, steps, _fault_steps(gaps, steps), builder.emit))
    with tempfile.TemporaryDirectory() as name, tempfile.TemporaryFile() as alerts:
        feeder = Feeder(Path(name), log=alerts)
        feeder.feed(first)
        feeder.drain()
        collector_started = feeder.cpu_seconds()
        for frame in rest:
            feeder.feed(frame)
        collector = feeder.finish() - collector_started

        started = time.process_time()
        capture = kvforensics.open(name, trace=False)
        summary = capture.to_dict()
        analyzed = time.process_time()
        tenants = capture.tenants
        finished = time.process_time()
    named = set(map(reader_and_writer, summary["findings"]))
    if named != engine.planted or len(summary["coverage"]["gaps"]) != gaps:
        sys.exit(f"planted {len(engine.planted)} leaks and {gaps} gaps, but analyze says otherwise:\n{capture}")
    if (tenants.status == "exposed").any() != bool(leaks):
        sys.exit(f"planted {leaks} leaks, but tenants says otherwise:\n{tenants}")
    return Cost(collector, analyzed - started, finished - started)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--leaks", type=int, default=20, help="in the smaller run")
    parser.add_argument("--gaps", type=int, default=5, help="in the smaller run")
    arguments = parser.parse_args(argv)
    leaks = arguments.leaks
    gaps = arguments.gaps
    cost(arguments.steps, arguments.batch, 1, 0)  # loads the imports and the compiled loops
    faults = [(0, 0), (leaks, 0), (10 * leaks, 0), (0, gaps), (0, 10 * gaps)]
    costs = [cost(arguments.steps, arguments.batch, *counts) for counts in faults]
    rows = []
    for counts, measured in zip(faults, costs, strict=True):
        cells = (f"{seconds:.1f} s, {seconds / clean:.1f}x" for seconds, clean in zip(measured, costs[0], strict=True))
        columns = "Leaks", "Gaps", "Collector", "`analyze`", "`tenants`"
        rows.append(dict(zip(columns, [*map(str, counts), *cells], strict=True)))
    reporting.print_table(rows)
    print("CPU time, and its ratio to the first row. Each run named exactly its planted leaks and gaps.")


if __name__ == "__main__":
    main()
