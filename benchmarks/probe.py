"""What the probe costs a step of each real engine with a stub model, against the engine's own host time."""

import argparse
import contextlib
import itertools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import reporting
from kvforensics.events.settings import Settings
from tests.engines.isolation import isolated
from tests.engines.sglang import servers as sglang
from tests.engines.vllm import engine as vllm
from tests.support import CLI, QUIET, ROOT

_SGLANG = "1.0.1"
TITLES = {"transformers": "Transformers", "sglang": "SGLang", "vllm": "vLLM"}
_WORKLOADS = {
    "standby": "the batch, before recording starts",
    "batch": "a full batch decodes, behind a shared prefix",
    "single": "the same with a batch of 1",
    "prefill": "each step is a full chunk of new prompt tokens",
}
MODEL = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 1024, "dtype": "bfloat16"}
MODEL |= {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1}
MODEL |= {"max_position_embeddings": 1 << 20}
# The sweep's default budget covers as many of the stub's slots as it would of a real model's.
_STUB_SLOT_BYTES = 256
_REAL_SLOT_BYTES = 56 << 10
_LAUNCH_MICROSECONDS = 10  # assumed, for each launch, copy and event


def capture_command(
    engine: str, folder: str, flags: list[str], module: str, plan: dict[str, Any]
) -> tuple[list[str], dict[str, str]]:
    """What runs a stubbed engine's `module` under `capture`, and its environment."""
    if engine == "sglang":
        python = sglang.RIG / "bin/python"
        environment = sglang.environment(_SGLANG)
    elif engine == "vllm":
        python = vllm.RIG / "bin/python"
        environment = vllm.environment(vllm.NEW)
        environment |= {"RIG_PLANTS": "{}", "VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_LOGGING_LEVEL": "ERROR"}
    else:
        python = Path(sys.executable)
        environment = os.environ | QUIET
    budget = Settings.fingerprint_mib * _STUB_SLOT_BYTES / _REAL_SLOT_BYTES
    command = [*CLI, "capture", "-o", f"{folder}/capture", *flags, "--fingerprint-mib", str(budget), "--"]
    return [*command, str(python), "-m", module, json.dumps(plan)], environment


def serve(engine: str, folder: str, plan: dict[str, Any]) -> int:
    command, environment = capture_command(engine, folder, ["--standby"], f"benchmarks.stubbed.in_{engine}", plan)
    with open(f"{folder}/log", "w") as log, open(f"{folder}/output", "w") as output:
        return subprocess.run(command, env=environment, cwd=ROOT, stdout=output, stderr=log).returncode


def measure(engine: str, plan: dict[str, Any]) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(MODEL))
        plan = plan | {"model": name, "results": f"{name}/results", "start": [*CLI, "start", f"{name}/capture"]}
        # Transformers opens no socket.
        status = serve(engine, name, plan) if engine == "transformers" else isolated(serve, engine, name, plan)
        log = (folder / "log").read_text()
        if status or "kvforensics: CLEAN" not in log:
            sys.exit(f"{log[-6000:]}\n{TITLES[engine]} failed, or its steps were not all recorded and found clean")
        if plan["profile"]:
            print((folder / "output").read_text())
        return json.loads((folder / "results").read_text())


class Cost(NamedTuple):
    """Of one workload, at one context. Times are microseconds of host time a step, and shares are fractions."""

    engine: str
    workload: str
    context: int
    share: float  # the probe's median over the engine's
    mean_share: float
    probe_p50: float
    probe_p99: float
    probe_mean: float
    engine_p50: float
    engine_p99: float
    engine_p99_with_probe: float
    p50_with_launches: float
    launches: float  # in the median step
    most_launches: int
    syncs: int
    tensor_work: float
    table_bytes: float
    slots_fingerprinted: float


def summarize(engine: str, result: dict[str, Any]) -> Cost:
    def column(part: str, name: str) -> np.ndarray:
        return np.array([step.get(name, 0) for step in result[part]])

    host = column("times", "probe")
    own = column("times", "engine")
    launches = column("counts", "launches")
    calls = np.median(launches + column("counts", "events"))
    return Cost(
        engine,
        result["workload"],
        result["context"],
        share=np.median(host) / np.median(own),
        mean_share=host.mean() / own.mean(),
        probe_p50=np.median(host),
        probe_p99=np.percentile(host, 99),
        probe_mean=host.mean(),
        engine_p50=np.median(own),
        engine_p99=np.percentile(own, 99),
        engine_p99_with_probe=np.percentile(own + host, 99),
        p50_with_launches=np.median(host) + calls * _LAUNCH_MICROSECONDS,
        launches=np.median(launches),
        most_launches=int(launches.max()),
        syncs=int(column("counts", "syncs").max()),
        tensor_work=np.median(column("times", "tensors")),
        table_bytes=np.median(column("counts", "table bytes") + column("counts", "copied bytes")),
        slots_fingerprinted=column("counts", "slots").mean(),
    )


def row(cost: Cost) -> dict[str, str]:
    return {
        "Engine": TITLES[cost.engine],
        "Workload": cost.workload,
        "Context": f"{cost.context:,}",
        "Host p50": f"{cost.probe_p50:,.0f} µs",
        "p99": f"{cost.probe_p99:,.0f} µs",
        "Mean": f"{cost.probe_mean:,.0f} µs",
        "Engine's p50": f"{cost.engine_p50:,.0f} µs",
        "Share": f"{cost.share:.1%}",
        "Share of the mean": f"{cost.mean_share:.1%}",
        "Engine's p99": f"{cost.engine_p99:,.0f} µs",
        "With the probe": f"{cost.engine_p99_with_probe:,.0f} µs ({cost.engine_p99_with_probe / cost.engine_p99:.2f}x)",
        "p50 with launches": f"{cost.p50_with_launches:,.0f} µs",
        "Launches (most)": f"{cost.launches:.0f} ({cost.most_launches})",
        "Syncs": f"{cost.syncs}",
        "Tensor work, on the CPU": f"{cost.tensor_work / 1000:,.1f} ms",
        "Tables touched": f"{cost.table_bytes / 2**20:,.1f} MiB",
        "Slots fingerprinted": f"{cost.slots_fingerprinted:,.0f}",
    }


def parts_row(engine: str, result: dict[str, Any]) -> dict[str, str]:
    titles = {"probe": "Hooks and adapter", "launching": "Preparing launches", "encoding": "Making and sending events"}
    titles |= {"cold": "Ten calls, after a step", "warm": "The same, repeated"}
    medians = {title: np.median([step[name] for step in result["parts"]]) for name, title in titles.items()}
    return {"Engine": TITLES[engine], "Workload": result["workload"], "Context": f"{result['context']:,}"} | {
        title: f"{median:,.0f} µs" for title, median in medians.items()
    }


def plans(options: dict[str, Any], rows: list[str]) -> Iterator[dict[str, Any]]:
    """One for each start of an engine. A batch of 1 has its own, as tables and graphs are sized for the batch."""
    if full_size := [workload for workload in rows if workload != "single"]:
        yield options | {"rows": full_size}
    if "single" in rows:
        yield options | {"rows": ["single"], "batch": 1}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", nargs="+", choices=TITLES, default=list(TITLES))
    parser.add_argument("--contexts", nargs="+", type=int, default=[1000, 10_000, 100_000], metavar="TOKENS")
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--steps", type=int, default=200, help="timed at each context")
    parser.add_argument("--turnover", type=int, default=16, help="one request is replaced every so many steps")
    parser.add_argument("--profile", action="store_true", help="also profile the probe's host time, in further steps")
    output = parser.add_mutually_exclusive_group()
    described = "; ".join(f"{name}: {meaning}" for name, meaning in _WORKLOADS.items())
    output.add_argument("--rows", nargs="+", choices=_WORKLOADS, default=list(_WORKLOADS), help=described)
    output.add_argument("--json", action="store_true", help="print only the recorded batch's rows, as a JSON list")
    options = vars(parser.parse_args(argv))
    engines = options.pop("engine")
    as_json = options.pop("json")
    # The standby runs first even if it is not printed, so that the batch meets the same cache as in the table.
    rows = ["standby", "batch"] if as_json else options["rows"]
    with contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
        runs = itertools.product(engines, plans(options, rows))
        results = [(engine, result) for engine, plan in runs for result in measure(engine, plan)]
    costs = [summarize(engine, result) for engine, result in results]
    if as_json:
        print(json.dumps([cost._asdict() for cost in costs if cost.workload == "batch"], indent=2))
        return
    reporting.print_table([row(cost) for cost in costs])
    if parts := [parts_row(engine, result) for engine, result in results if result["parts"]]:
        reporting.print_table(parts)
    print("Targets for the batch: a share of 3%, 5% of the mean, and the engine's p99 at most doubled.")
    print("For a batch of 1 and for prefill: a share of 5%. In a median step: 4 launches. No sync.")


if __name__ == "__main__":
    # By its name, which `isolated` needs.
    from benchmarks import probe

    probe.main()
