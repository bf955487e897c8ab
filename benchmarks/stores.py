"""What it costs the collector to verify loads from a store. The baseline computes the same requests again."""

import argparse
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import kvforensics
from benchmarks import reporting
from kvforensics.collector.pipeline import EventPipeline
from kvforensics.collector.sources.digests import Digests
from kvforensics.collector.sources.ingest import SourceIngest
from kvforensics.collector.store_loads import StoreLoadMatcher
from kvforensics.events.model import Event, Kind
from kvforensics.events.runs import single
from kvforensics.events.settings import Settings
from kvforensics.store import folder as capture_folder

_TOKENS = 4096
_POOL_REQUESTS = 256


def request_events(number: int, text: int, is_loaded: bool) -> Iterator[Event]:
    start = number % _POOL_REQUESTS * _TOKENS
    slots = single(start, start + _TOKENS)
    tokens, fingerprints = np.random.default_rng(text).integers(1, 1 << 40, (2, _TOKENS))
    yield Event(Kind.REQUEST, number, stop=_TOKENS, info={"name": f"r{number}", "context": ""})
    yield Event(Kind.TOKENS, number, numbers=tokens)
    yield Event(Kind.ALLOC, number, 1, runs=slots)
    if is_loaded:
        info = {"transfer": f"load {number}", "external": True}
        yield Event(Kind.RECEIVE, number, 1, stop=_TOKENS, runs=slots, digests=fingerprints, info=info)
    else:
        yield Event(Kind.WRITE, number, 1, runs=slots)
        yield Event(Kind.FINGERPRINT, pool=1, runs=slots, digests=fingerprints)
    yield Event(Kind.TABLE, number, 1, runs=slots)
    yield Event(Kind.READ, number, 1, stop=_TOKENS)
    yield Event(Kind.RELEASE, number, 1, runs=slots)
    yield Event(Kind.END, number, info={"status": "finished"})


def record(folder: Path, requests: int, has_store: bool) -> list[float]:
    """The CPU seconds for each request. Every second one repeats an earlier text."""
    capture_folder.create(folder)
    pipeline = EventPipeline(folder, Settings(), Digests(), {}, None, print)
    pipeline.observers.append(StoreLoadMatcher(pipeline))
    source = SourceIngest(pipeline.ingest, {"engine": "benchmark"})
    info = {"name": "kv", "slots": _POOL_REQUESTS * _TOKENS, "page": 16} | ({"store": "0"} if has_store else {})
    source.feed(Event(Kind.POOL, pool=1, info=info))
    chance = random.Random(0)
    seconds = []
    for number in range(1, requests + 1):
        is_repeat = number % 2 == 0
        text = chance.randrange(max(1, number - 1001), number, 2) if is_repeat else number
        events = list(request_events(number, text, is_repeat and has_store))
        started = time.thread_time()
        for event in events:
            event.time = time.time()
            source.feed(event)
        pipeline.upkeep()
        seconds.append(time.thread_time() - started)
    source.close()
    pipeline.close()
    return seconds


def measure(requests: int, has_store: bool) -> tuple[float, dict[str, str]]:
    with tempfile.TemporaryDirectory() as name:
        seconds = record(Path(name, "capture"), requests, has_store)
        stored = sum(file.stat().st_size for file in Path(name, "capture").glob("*.h5"))
        if (verdict := kvforensics.open(Path(name, "capture")).verdict) != "clean":
            sys.exit(f"healthy traffic was {verdict}")
    return sum(seconds), {
        "Repeats are": "loaded" if has_store else "computed",
        "Tokens a CPU second": f"{requests * _TOKENS / sum(seconds):,.0f}",
        "Slowest request": f"{max(seconds) * 1000:.0f} ms",
        "Bytes on disk a token": f"{stored / (requests * _TOKENS):.1f}",
    }


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=4000, help=f"of {_TOKENS:,} tokens")
    arguments = parser.parse_args(argv)
    results = [measure(arguments.requests, has_store) for has_store in (False, True)]
    baseline = results[0][0]
    reporting.print_table([row | {"Ratio": f"{seconds / baseline:.1f}"} for seconds, row in results])


if __name__ == "__main__":
    main()
