"""What `--guard` costs beside recording alone: throughput, the first token's delay, and CPU time.

Two copies of each real engine, one recorded and one also guarded, take turns to serve the same steps. The model is a
stub, on a stand-in GPU whose steps take `--step-ms`.
"""

import argparse
import contextlib
import json
import os
import select
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks import probe, reporting
from benchmarks.paced.results import EXTRA_TURNOVERS, Round
from tests.engines.isolation import isolated
from tests.support import ROOT

_GUARD = ["--guard", "--guard-wait", "120"]  # output waits while the other copy has its turn
_TURNOVER = 8


class Server:
    def __init__(self, engine: str, folder: Path, flags: list[str], plan: dict[str, Any]) -> None:
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(probe.MODEL))
        self._log = folder / "log"
        replies = folder / "replies"
        os.mkfifo(replies)
        plan = plan | {"model": str(folder), "results": str(replies)}
        command, environment = probe.capture_command(engine, str(folder), flags, f"benchmarks.paced.in_{engine}", plan)
        with open(self._log, "w") as log:
            streams = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log}
            self._process = subprocess.Popen(command, env=environment, cwd=ROOT, text=True, **streams)
        # Open for writing too, so that this does not wait for an engine that has failed.
        self._replies = os.fdopen(os.open(replies, os.O_RDWR))

    def _reply(self) -> Any:
        while not select.select([self._replies], [], [], 1.0)[0]:
            if self._process.poll() is not None:
                sys.exit(f"{self._log.read_text()[-6000:]}\nthe engine failed")
        return json.loads(self._replies.readline())

    def _collector_seconds(self) -> float:
        children = psutil.Process(self._process.pid).children()
        collectors = [child for child in children if "kvforensics.collector" in child.cmdline()]
        # The main thread's time, which the kernel gives in nanoseconds only here.
        return sum(int(Path(f"/proc/{each.pid}/schedstat").read_text().split()[0]) for each in collectors) / 1e9

    def serve(self, step_seconds: float, steps: int) -> tuple[Round, float]:
        """Also returns the collector's CPU seconds a step."""
        before = self._collector_seconds()
        print(json.dumps([step_seconds, steps]), file=self._process.stdin, flush=True)
        served = Round(*self._reply())
        return served, (self._collector_seconds() - before) / (steps + EXTRA_TURNOVERS * _TURNOVER)

    def finish(self) -> int:
        """Returns how many tokens its clients got in all."""
        self._process.stdin.close()
        tokens = self._reply()
        status = self._process.wait()
        log = self._log.read_text()
        if status or "kvforensics: CLEAN" not in log or "unchecked" in log:
            sys.exit(f"{log[-6000:]}\nthe steps were not all recorded, checked in time and found clean")
        return tokens

    def close(self) -> None:
        self._replies.close()
        self._process.terminate()
        self._process.wait()


def run_rounds(engine: str, options: dict[str, Any]) -> list[list[tuple[Round, float]]]:
    """The recorded copy's rounds, and the guarded one's."""
    steps = options["steps"]
    all_steps = (1 + options["rounds"]) * (steps + EXTRA_TURNOVERS * _TURNOVER)
    plan = {"start": [], "rows": [], "profile": False, "turnover": _TURNOVER, "steps": all_steps}
    plan |= {"batch": options["batch"], "contexts": [options["context"]]}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as running:
        servers = [
            running.enter_context(contextlib.closing(Server(engine, Path(folder, name), flags, plan)))
            for name, flags in (("recorded", []), ("guarded", _GUARD))
        ]
        for server in servers:  # waits for its start, and warms it up
            server.serve(0.0, steps)
        rounds: list[list[tuple[Round, float]]] = [[], []]
        for number in range(options["rounds"]):
            for side in (number % 2, 1 - number % 2):
                rounds[side].append(servers[side].serve(options["step_ms"] / 1000, steps))
        recorded, guarded = (server.finish() for server in servers)
    if recorded != guarded:
        sys.exit(f"the recorded engine delivered {recorded} tokens, and the guarded one {guarded}")
    return rounds


def rows(engine: str, sides: list[list[tuple[Round, float]]]) -> tuple[dict[str, str], dict[str, str]]:
    """Of the table of what clients see, and of that of the work."""
    recorded, guarded = ([Round(*served) for served, _ in side] for side in sides)
    step = np.mean([served.step for served in recorded])
    waits = [np.concatenate([served.first_tokens for served in side]) for side in (recorded, guarded)]
    delays = waits[1] - waits[0]  # the same request, in the same step

    def both(values: list[list[float]], scale: float = 1e6, unit: str = " µs") -> str:
        alone, with_guard = (scale * np.median(side) for side in values)
        return f"{alone:,.0f}{unit} {with_guard - alone:+,.0f}"

    def column(name: str) -> list[list[float]]:
        return [[getattr(served, name) for served in side] for side in (recorded, guarded)]

    seen = {
        "Engine": probe.TITLES[engine],
        "Step, recorded": f"{1000 * step:.1f} ms",
        "Extra time (95% interval)": reporting.overhead(*reversed(column("step"))),
        "First token, recorded": f"{1000 * np.median(waits[0]):.1f} ms",
        "Delay, median": f"{1000 * np.median(delays):.1f} ms = {np.median(delays) / step:.2f} steps",
        "Delay, p95": f"{np.percentile(delays, 95) / step:.2f} steps",
    }
    work = {
        "Engine": probe.TITLES[engine],
        "Engine's own code": both(column("engine")),
        "Our hooks": both(column("hooks")),
        "Other threads": both(column("other_threads")),
        "Collector": both([[seconds for _, seconds in side] for side in sides]),
        "Slots fingerprinted": both(column("slots"), 1, ""),
    }
    return seen, work


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", nargs="+", choices=probe.TITLES, default=list(probe.TITLES))
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--context", type=int, default=1000, metavar="TOKENS")
    parser.add_argument("--step-ms", type=float, default=25.0, help="the stand-in GPU's time for a forward pass")
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--steps", type=int, default=48, help=f"timed in each round; a multiple of {_TURNOVER}")
    options = vars(parser.parse_args(argv))
    if options["steps"] < 1 or options["steps"] % _TURNOVER:
        parser.error(f"--steps must be a multiple of {_TURNOVER}, as one request is replaced every {_TURNOVER} steps")
    tables = []
    for engine in options.pop("engine"):
        # Transformers opens no socket.
        sides = run_rounds(engine, options) if engine == "transformers" else isolated(run_rounds, engine, options)
        tables.append(rows(engine, sides))
    seen, work = zip(*tables, strict=True)
    reporting.print_table(list(seen))
    print("Targets: under 1% of extra time, and a first token at most one step later.")
    reporting.print_table(list(work))
    print("CPU time and slots are for a step: with recording alone, and then what the guard adds.")


if __name__ == "__main__":
    # By its name, which `isolated` needs.
    from benchmarks import guard

    guard.main()
