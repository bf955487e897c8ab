"""What recording with the defaults costs on a GPU: throughput, kernel times, launches and syncs.

Two Transformers servers with the same random model share the device, one of them under `kvforensics capture`, and
serve the same batches in turn. With `--guard`, both are recorded and one is also guarded. Nothing is downloaded.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

import kvforensics
from benchmarks import reporting

_DEFAULTS = {
    "cuda": {"model": "7b", "batch": 256, "prompt": 64, "answer": 64, "rounds": 16},
    "cpu": {"model": "tiny", "batch": 4, "prompt": 8, "answer": 8, "rounds": 4},
}
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
_CALLS = {
    "Launches": re.compile(r"cu(da)?(Launch|GraphLaunch|Memcpy\w*Async|Memset)"),
    "Syncs": re.compile(r"cu(da)?(\w+Synchronize|Memcpy(?!\w*Async))"),
}
_SHOWN_KERNELS = 12


def _ask(server: subprocess.Popen, action: str, seed: int) -> dict[str, Any]:
    print(action, seed, file=server.stdin, flush=True)
    if not (line := server.stdout.readline()):
        sys.exit("a server failed; if it ran out of memory, try --model 1b or a smaller --batch")
    return json.loads(line)


def _prefixes(folder: str, is_guarded: bool) -> list[list[str]]:
    """Of each side's command. The baseline is first."""
    capture = [sys.executable, "-m", "kvforensics", "capture", "-o"]
    if is_guarded:
        return [[*capture, f"{folder}/baseline", "--"], [*capture, f"{folder}/capture", "--guard", "--"]]
    return [[], [*capture, f"{folder}/capture", "--"]]


def run_rounds(
    prefixes: list[list[str]], rounds: int, sizes: dict[str, Any]
) -> tuple[list[list[float]], list[dict[str, Any]]]:
    """Each side's seconds a round, and its profile of a further round."""
    command = [sys.executable, "-m", "benchmarks.gpu_server", json.dumps(sizes)]
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": os.environ | _OFFLINE}
    with ExitStack() as running:
        servers = []
        for prefix in prefixes:
            server = subprocess.Popen([*prefix, *command], cwd=Path(__file__).parent.parent, **options)
            servers.append(running.enter_context(server))
            for seed in (0, 1):  # compiles kernels and captures graphs
                _ask(server, "serve", seed)
        seconds: list[list[float]] = [[], []]
        for seed in range(2, 2 + rounds):
            for side in (seed % 2, 1 - seed % 2):
                seconds[side].append(_ask(servers[side], "serve", seed)["seconds"])
        return seconds, [_ask(server, "profile", 2 + rounds) for server in servers]


def added(plain: dict[str, Any], recorded: dict[str, Any], part: str) -> dict[str, tuple[float, float]]:
    """The calls and microseconds a step that recording adds, for each name that it calls more often."""
    extra = {}
    for name, (count, microseconds) in recorded[part].items():
        usual_count, usual_microseconds = plain[part].get(name, (0, 0))
        if count > usual_count:
            extra[name] = (count - usual_count) / plain["steps"], (microseconds - usual_microseconds) / plain["steps"]
    return extra


def report(
    sizes: dict[str, Any], seconds: list[list[float]], plain: dict[str, Any], recorded: dict[str, Any], is_guarded: bool
) -> None:
    on_gpu = sizes["device"] != "cpu"
    kernels = added(plain, recorded, "kernels")
    calls = added(plain, recorded, "calls")
    tokens = sizes["batch"] * sizes["answer"] * len(seconds[0])
    kernel_time = sum(microseconds for _, microseconds in kernels.values())
    row = {
        "Device": torch.cuda.get_device_name() if on_gpu else "CPU",
        "Model": f"{sizes['model']}, {plain['attention']}, batch {sizes['batch']}",
        "Step": f"{sum(seconds[0]) / len(seconds[0]) / plain['steps'] * 1000:.1f} ms",
        "Output tokens a second": f"{tokens / sum(seconds[0]):,.0f}",
        "Guarded" if is_guarded else "Recorded": f"{tokens / sum(seconds[1]):,.0f}",
        "Extra time (95% interval)": reporting.overhead(seconds[1], seconds[0]),
        "Kernel time a step": f"{kernel_time:,.0f} µs",
    }
    for title, pattern in _CALLS.items():
        count = sum(per_step for name, (per_step, _) in calls.items() if pattern.match(name))
        row[f"{title} a step"] = f"{count:.2f}" if on_gpu else "no GPU"
    reporting.print_table([row])
    slowest = sorted(kernels.items(), key=lambda item: -item[1][1])[:_SHOWN_KERNELS]
    if slowest:
        reporting.print_table(
            [
                {"Kernel": f"`{name[:60]}`", "Calls a step": f"{count:.2f}", "Time a step": f"{microseconds:,.1f} µs"}
                for name, (count, microseconds) in slowest
            ]
        )
    if is_guarded:
        print("All is against recording alone. Targets: under 1%, no sync.")
    else:
        print("Kernel times, launches and syncs are what recording adds. Targets: under 0.5%, 4 launches, no sync.")
    if "flash" not in plain["attention"]:
        print("Without FlashAttention the engine's steps are slow, and the extra time in percent is too low.")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=_DEFAULTS, default="cuda", help="cpu only exercises this program")
    parser.add_argument("--model", choices=("7b", "1b", "tiny"), help="the default, 7b, needs about 50 GiB")
    parser.add_argument("--guard", action="store_true", help="compare the guard with recording alone")
    for name in ("batch", "prompt", "answer", "rounds"):
        parser.add_argument(f"--{name}", type=int, help=f"default on a GPU: {_DEFAULTS['cuda'][name]}")
    given = {name: value for name, value in vars(parser.parse_args(argv)).items() if value}
    if given["device"] == "cuda" and not torch.cuda.is_available():
        parser.exit(2, "torch finds no GPU. To exercise this benchmark without one, add --device cpu\n")
    is_guarded = given.pop("guard", False)
    sizes = _DEFAULTS[given["device"]] | given
    with tempfile.TemporaryDirectory() as folder:
        seconds, (plain, recorded) = run_rounds(_prefixes(folder, is_guarded), sizes.pop("rounds"), sizes)
        if (capture := kvforensics.open(f"{folder}/capture", trace=False)).verdict != "clean":
            sys.exit(f"the requests were not all recorded and found clean:\n{capture}")
    report(sizes, seconds, plain, recorded, is_guarded)
    if plain["steps"] != recorded["steps"]:
        sys.exit(
            f"the two sides ran {plain['steps']} and {recorded['steps']} steps, so their kernels cannot be compared"
        )


if __name__ == "__main__":
    main()
