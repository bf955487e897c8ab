"""What the collector costs: CPU time and disk a token, memory over a long run, and the time to an alert."""

import argparse
import sys
import tempfile
import time
import zlib
from pathlib import Path

from benchmarks import frames, reporting, soak
from benchmarks.feeding import Feeder, folder_bytes, leaks_found
from benchmarks.simulation import evenly_spaced
from kvforensics.cli.recording_options import parse_size
from kvforensics.events import wire

_LEAKS = 3
_SOAK_LEAKS = 20
_SLOT_BYTES = 56 << 10  # 28 layers of 4 KV heads of 128 bf16 values, as in Qwen2.5-7B


def baseline_seconds(built: list[frames.Frame]) -> float:
    """A logger that decodes each frame and compresses it, and checks nothing."""
    started = time.thread_time()
    compressor = zlib.compressobj(1)
    for frame in built:
        wire.decode(frame.data)
        compressor.compress(frame.data)
    return time.thread_time() - started


def speed(built: list[frames.Frame]) -> dict[str, str]:
    """The first fifth warms the collector up. The rest is timed, with the closing of the capture."""
    warm_up = built[: len(built) // 5]
    timed = built[len(built) // 5 :]
    with tempfile.TemporaryDirectory() as name:
        feeder = Feeder(Path(name))
        for frame in warm_up:
            feeder.feed(frame)
        feeder.drain()
        started = feeder.cpu_seconds()
        for frame in timed:
            feeder.feed(frame)
        seconds = feeder.finish() - started
        stored = folder_bytes(Path(name))
        if (named := leaks_found(Path(name))) != set(feeder.planted) or len(named) != _LEAKS:
            sys.exit(f"planted {set(feeder.planted)}, but analyze named {named}")
    tokens = sum(frame.tokens for frame in timed)
    baseline = baseline_seconds(timed)
    return {
        "Tokens computed": f"{feeder.tokens:,}",
        "Tokens a CPU second": f"{tokens / seconds:,.0f}",
        "Baseline": f"{tokens / baseline:,.0f}",
        "Ratio": f"{seconds / baseline:.1f}",
        "Bytes on disk a token": f"{stored / feeder.tokens:.1f}",
    }


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=6000, help="of the decoding engine")
    parser.add_argument("--batch", type=int, default=256, help="of the decoding engine")
    parser.add_argument("--tokens", type=int, default=4_000_000, help="of chat traffic, prefix hits included")
    parser.add_argument("--traffic", nargs="+", choices=("decoding", "chat"), default=("decoding", "chat"))
    parser.add_argument("--keep", metavar="SIZE", help="instead, one long decoding run as a flight recorder")
    arguments = parser.parse_args(argv)
    if arguments.keep:
        faulty = evenly_spaced(_SOAK_LEAKS, arguments.steps)
        built_as_needed = frames.decoding(arguments.steps, arguments.batch, _SLOT_BYTES, faulty)
        soak.run(built_as_needed, faulty, arguments.steps, parse_size("--keep", arguments.keep))
        return
    faulty = evenly_spaced(_LEAKS, arguments.steps)
    sources = {
        "decoding": lambda: frames.decoding(arguments.steps, arguments.batch, _SLOT_BYTES, faulty),
        "chat": lambda: frames.chat(arguments.tokens, _SLOT_BYTES, _LEAKS),
    }
    rows = [{"Traffic": traffic, **speed(list(sources[traffic]()))} for traffic in arguments.traffic]
    reporting.print_table(rows)
    print(f"Targets: a ratio of 2.5, 24 bytes a token. Each run named exactly its {_LEAKS} planted leaks.")


if __name__ == "__main__":
    main()
