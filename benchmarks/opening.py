"""How long `open` and `import` take for a million events, against only reading the same files.

Both have the traffic of benchmarks.timeline. `--inputs` keeps the files, so that another release can be timed on them.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

import kvforensics
from benchmarks import timeline
from benchmarks.paging import SimulatedPool
from benchmarks.reporting import print_table
from benchmarks.simulation import Simulation, evenly_spaced
from kvforensics.events.model import Event, Kind, decode_columns
from kvforensics.events.runs import expand, to_runs
from kvforensics.store.layout import FIRST_SEGMENT
from kvforensics.store.reader import Segment

_EVENTS_A_REQUEST = 11
_LINES_A_REQUEST = 215
_LEAKS = 30
_FIRST_POOL_EVENT = 3
_WARM_UP_SECONDS = 900  # of the capture: enough events for all the compiled loops to be used
_ROWS_AT_ONCE = 1 << 20


class _PublicEvents:
    """Writes a simulation as docs/other-runtimes.md asks: each read lists the request's whole block table."""

    def __init__(self, write: Callable[[str], object]) -> None:
        self._write = write
        self._tables: dict[int, list[int]] = {}
        self._before_tokens: list[Event] = []  # a request is declared with its tokens, which come after its claims

    def __call__(self, event: Event) -> None:
        if event.kind == Kind.REQUEST or (self._before_tokens and event.kind != Kind.TOKENS):
            self._before_tokens.append(event)
            return
        moment = {"t": event.time, "step": event.step} if event.step else {"t": event.time}
        for due in (event, *self._before_tokens):
            for fields in self._translate(due):
                self._write(json.dumps(fields | moment) + "\n")
        self._before_tokens.clear()

    def _translate(self, event: Event) -> Iterator[dict[str, Any]]:
        request = event.request
        if event.kind == Kind.POOL:
            yield {"event": "pool", "pool": "kv", "slots": event.info["slots"], "page": event.info["page"]}
        elif event.kind == Kind.TOKENS:  # a short prompt is prefilled in one step
            self._tables[request] = []
            yield {"event": "request", "request": f"r{request}", "tenant": "one", "tokens": event.numbers.tolist()}
        elif event.kind == Kind.TABLE:
            slots = expand(event.runs).tolist()
            self._tables[request][event.at : event.at + len(slots)] = slots
        elif event.kind == Kind.READ:
            yield self._read(request)
        elif event.kind == Kind.WRITE:
            yield self._on_slots("write", request, event.runs.tolist()) | {"at": event.at}
        elif event.kind in (Kind.ALLOC, Kind.SHARE, Kind.RELEASE):
            yield self._on_slots(Kind(event.kind).name.lower(), request, event.runs.tolist())
        elif event.kind == Kind.DECODE:
            for request, at, _, slot, token in decode_columns(event).T.tolist():
                self._tables[request].append(slot)
                yield {"event": "tokens", "request": f"r{request}", "at": at, "tokens": [-token]}
                yield self._on_slots("write", request, [[slot, slot + 1]]) | {"at": at}
                yield self._read(request)
        elif event.kind == Kind.END:
            del self._tables[request]
            yield {"event": "end", "request": f"r{request}", "status": "finished"}

    def _on_slots(self, name: str, request: int, runs: list[list[int]]) -> dict[str, Any]:
        return {"event": name, "pool": "kv", "request": f"r{request}", "slots": runs}

    def _read(self, request: int) -> dict[str, Any]:
        return self._on_slots("read", request, to_runs(np.array(self._tables[request])).tolist()) | {"at": 0}


def write_event_file(path: Path, events: int) -> None:
    # The first minutes of the hour, so that the batch is as large as in the capture.
    traffic = timeline.arrivals(events // _EVENTS_A_REQUEST)[: events // _LINES_A_REQUEST]
    with path.open("w") as file:
        pool = SimulatedPool(_PublicEvents(file.write), "kv")
        for _ in Simulation([pool], [], evenly_spaced(_LEAKS, len(traffic))).run(traffic):
            pass


def seconds(work: Callable[[], object]) -> tuple[float, float]:
    """On the wall, and of the processor, with that of child processes."""

    def processor() -> float:
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        return time.process_time() + children.ru_utime + children.ru_stime

    wall_before = time.perf_counter()
    processor_before = processor()
    work()
    return time.perf_counter() - wall_before, processor() - processor_before


def read_datasets(folder: Path) -> None:
    with h5py.File(next(folder.glob("*.h5"))) as file:
        for dataset in file.values():
            for start in range(0, len(dataset), _ROWS_AT_ONCE):
                dataset[start : start + _ROWS_AT_ONCE]


def parse_lines(path: Path) -> None:
    with path.open() as file:
        for line in file:
            json.loads(line)


def row(name: str, work: tuple[float, float], baseline: tuple[float, float]) -> dict[str, str]:
    return {
        "Work": name,
        "Wall": f"{work[0]:.1f} s",
        "CPU": f"{work[1]:.1f} s",
        "Baseline": f"{baseline[1]:.1f} s",
        "Ratio of CPU": f"{work[1] / baseline[1]:.1f}",
    }


def time_open(inputs: Path, events: int) -> list[dict[str, str]]:
    folder = inputs / f"capture-{events}"
    if not folder.exists():
        timeline.record(timeline.arrivals(events // _EVENTS_A_REQUEST), folder, _LEAKS)
    began = Segment(folder / FIRST_SEGMENT).event(_FIRST_POOL_EVENT).time
    kvforensics.open(folder, until=began + _WARM_UP_SECONDS)  # so that the next does not pay for compiling
    baseline = seconds(lambda: read_datasets(folder))
    opened = []
    opening = seconds(lambda: opened.append(kvforensics.open(folder)))
    [capture] = opened
    verdict = seconds(lambda: (capture.verdict, repr(capture)))
    picture = seconds(lambda: kvforensics.timeline(capture).png())
    requests = seconds(lambda: capture.requests)
    if len(capture.findings) < _LEAKS:
        sys.exit(f"planted {_LEAKS} leaks, but found {len(capture.findings)}")
    length = capture.analysis.streams[0].stored.length
    print(f"open: {length:,} events, {len(capture.requests):,} requests, {len(capture.findings):,} findings")
    return [
        row("`open`", opening, baseline),
        row("then the verdict and summary", verdict, baseline),
        row("then the first timeline", picture, baseline),
        row("then `.requests`", requests, baseline),
    ]


def time_import(inputs: Path, events: int) -> list[dict[str, str]]:
    path = inputs / f"events-{events}.jsonl"
    if not path.exists():
        write_event_file(path, events)
    baseline = seconds(lambda: parse_lines(path))
    with tempfile.TemporaryDirectory() as folder:
        command = [Path(sys.executable).with_name("kvforensics"), "import", path, "-o", Path(folder, "capture")]
        importing = seconds(lambda: subprocess.run(command, check=True))
    return [row("`kvforensics import`", importing, baseline)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=1_000_000, help="about")
    parser.add_argument("--inputs", type=Path, help="a folder to keep the inputs in, and to take them from")
    parser.add_argument("--only", choices=["open", "import"])
    arguments = parser.parse_args()
    os.environ["KVFORENSICS_CACHE"] = "off"
    rows = []
    with tempfile.TemporaryDirectory() as temporary:
        inputs = arguments.inputs or Path(temporary)
        inputs.mkdir(parents=True, exist_ok=True)
        if arguments.only != "import":
            rows += time_open(inputs, arguments.events)
        if arguments.only != "open":
            rows += time_import(inputs, arguments.events)
    print_table(rows)


if __name__ == "__main__":
    main()
