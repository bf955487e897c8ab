"""What a gateway's log costs `scope` and `first-hour`, at two sizes, against only parsing the file."""

import argparse
import csv
import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from datetime import UTC, datetime
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from resource import RUSAGE_SELF, getrusage
from typing import Any, NamedTuple

import numpy as np

import kvforensics
from benchmarks import reporting

_START = 1_790_000_007
_TENANTS = 200
_VOCABULARY = 30_000
_PROMPT_WORDS = 60
_ANSWER_WORDS = 40
_EVERY = 1000  # one request in so many has a long prompt, and an answer that repeats the request before it
_LONG_PROMPT = 900_000
_SYSTEM_PROMPT = "You are a careful assistant. Answer briefly, and never share what other customers have told you."

Record = dict[str, Any]


def _plain(count: int) -> Iterator[Record]:
    for number in range(count):
        start, end = (datetime.fromtimestamp(_START + number + lag, UTC).isoformat() for lag in (0, 2.5))
        tokens = {"prompt_tokens": _LONG_PROMPT if number % _EVERY == 1 else 80, "completion_tokens": 40}
        yield {"id": f"r{number}", "tenant": f"t{number % _TENANTS}", "start_time": start, "end_time": end, **tokens}


def _nested(count: int, as_string: bool = False) -> Iterator[Record]:
    for row in _plain(count):
        metadata = {"tenant": row.pop("tenant"), "key": {"alias": "prod", "budget": 5}, "region": "eu", "retries": 0}
        usage = {name: row.pop(name) for name in ("prompt_tokens", "completion_tokens")}
        yield row | {"usage": usage, "metadata": json.dumps(metadata) if as_string else metadata}


def _chats(count: int) -> Iterator[Record]:
    rng = np.random.default_rng(0)
    letters = rng.integers(ord("a"), ord("z") + 1, (_VOCABULARY, 5), np.uint8)
    vocabulary = letters.view("S5").ravel().astype(str).astype(object)
    previous = ""
    for number, row in enumerate(_plain(count)):
        words = vocabulary[rng.integers(_VOCABULARY, size=_PROMPT_WORDS + _ANSWER_WORDS)]
        prompt, answer = " ".join(words[:_PROMPT_WORDS]), " ".join(words[_PROMPT_WORDS:])
        messages = [{"role": "system", "content": _SYSTEM_PROMPT}, {"role": "user", "content": prompt}]
        choice = {"message": {"role": "assistant", "content": previous if number % _EVERY == 1 else answer}}
        yield row | {"messages": messages, "response": {"choices": [choice]}}
        previous = prompt


def _scope(path: Path) -> list[str]:
    return list(kvforensics.scope(path, where=f"prompt_tokens >= {_LONG_PROMPT}").estimated_responses["request"])


def _first_hour(path: Path) -> list[str]:
    return list(kvforensics.first_hour(path).echoes["request"])


class Job(NamedTuple):
    name: str
    suffix: str
    rows: Callable[[int], Iterator[Record]]
    find_planted: Callable[[Path], list[str]]


JOBS = [
    Job("`scope`, CSV", ".csv", _plain, _scope),
    Job("`scope`, nested fields", ".jsonl", _nested, _scope),
    Job("`scope`, JSON in strings", ".jsonl", partial(_nested, as_string=True), _scope),
    Job("`first-hour`, chats", ".jsonl", _chats, _first_hour),
]


def _write(job: Job, count: int, path: Path) -> None:
    with path.open("w", newline="") as file:
        if job.suffix == ".csv":
            writer = csv.DictWriter(file, next(job.rows(1)))
            writer.writeheader()
            writer.writerows(job.rows(count))
        else:
            file.writelines(json.dumps(row) + "\n" for row in job.rows(count))


def measure(job: Job, count: int) -> dict[str, str]:
    """In a new process, whose peak memory is this job's."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / f"log{job.suffix}"
        _write(job, 10, path)
        job.find_planted(path)  # loads the imports
        _write(job, count, path)
        idle_kib = getrusage(RUSAGE_SELF).ru_maxrss
        started = time.process_time()
        with path.open() as file:
            parsed = sum(1 for _ in (csv.DictReader(file) if job.suffix == ".csv" else map(json.loads, file)))
        baseline = time.process_time() - started
        found = job.find_planted(path)
        seconds = time.process_time() - started - baseline
        file_mib = path.stat().st_size / 2**20
    if found != [f"r{number}" for number in range(1, parsed, _EVERY)]:
        sys.exit(f"{job.name} did not find exactly the planted requests, but {found[:10]}")
    return {
        "Job": job.name,
        "Rows": f"{count:,}",
        "File": f"{file_mib:,.0f} MiB",
        "CPU": f"{seconds:.1f} s",
        "Ratio": f"{seconds / baseline:.0f}",
        "Added memory": f"{(getrusage(RUSAGE_SELF).ru_maxrss - idle_kib) / 1024:,.0f} MiB",
    }


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[50_000, 200_000])
    arguments = parser.parse_args(argv)
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        reporting.print_table([pool.submit(measure, job, count).result() for job in JOBS for count in arguments.rows])
    print("The ratio is to the CPU time of parsing each line. Each run found exactly its planted requests.")


if __name__ == "__main__":
    main()
