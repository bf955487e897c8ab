"""What the probe costs a step of each real engine with a stub model, against the engine's own host time."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import reporting
from kvforensics.events.settings import Settings
from tests.engines.isolation import isolated
from tests.engines.sglang import servers as sglang
from tests.engines.vllm import engine as vllm
from tests.support import CLI, QUIET, ROOT

_SGLANG = "1.0.1"
_TITLES = {"transformers": "Transformers", "sglang": "SGLang", "vllm": "vLLM"}
_MODEL = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 1024, "dtype": "bfloat16"}
_MODEL |= {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1}
_MODEL |= {"max_position_embeddings": 1 << 20}
# The sweep's default budget covers as many of the stub's slots as it would of a real model's.
_STUB_SLOT_BYTES = 256
_REAL_SLOT_BYTES = 56 << 10
_LAUNCH_MICROSECONDS = 10  # assumed, for each launch, copy and event


def serve(engine: str, folder: str, plan: dict[str, Any]) -> int:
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
    command = [*CLI, "capture", "-o", f"{folder}/capture", "--standby", "--fingerprint-mib", str(budget), "--"]
    command += [str(python), "-m", f"benchmarks.stubbed.in_{engine}", json.dumps(plan)]
    with open(f"{folder}/log", "w") as log, open(f"{folder}/output", "w") as output:
        return subprocess.run(command, env=environment, cwd=ROOT, stdout=output, stderr=log).returncode


def measure(engine: str, plan: dict[str, Any]) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(_MODEL))
        plan = plan | {"model": name, "results": f"{name}/results", "start": [*CLI, "start", f"{name}/capture"]}
        # Transformers opens no socket.
        status = serve(engine, name, plan) if engine == "transformers" else isolated(serve, engine, name, plan)
        log = (folder / "log").read_text()
        if status or "kvforensics: CLEAN" not in log:
            sys.exit(f"{log[-6000:]}\n{_TITLES[engine]} failed, or its steps were not all recorded and found clean")
        if plan["profile"]:
            print((folder / "output").read_text())
        return json.loads((folder / "results").read_text())


def row(engine: str, result: dict[str, Any]) -> dict[str, str]:
    def column(part: str, name: str) -> np.ndarray:
        return np.array([step.get(name, 0) for step in result[part]])

    host = column("times", "probe")
    own = column("times", "engine")
    launches = column("counts", "launches")
    calls = np.median(launches + column("counts", "events"))
    touched = column("counts", "table bytes") + column("counts", "copied bytes")
    return {
        "Engine": _TITLES[engine],
        "Context": "standby" if result["standby"] else f"{result['context']:,}",
        "Host p50": f"{np.median(host):,.0f} µs",
        "p99": f"{np.percentile(host, 99):,.0f} µs",
        "Mean": f"{host.mean():,.0f} µs",
        "Engine's p50": f"{np.median(own):,.0f} µs",
        "Share": f"{np.median(host) / np.median(own):.1%}",
        "p50 with launches": f"{np.median(host) + calls * _LAUNCH_MICROSECONDS:,.0f} µs",
        "Launches (most)": f"{np.median(launches):.0f} ({launches.max()})",
        "Syncs": f"{column('counts', 'syncs').max()}",
        "Tensor work, on the CPU": f"{np.median(column('times', 'tensors')) / 1000:,.1f} ms",
        "Tables touched": f"{np.median(touched) / 2**20:,.1f} MiB",
        "Slots fingerprinted": f"{column('counts', 'slots').mean():,.0f}",
    }


def parts_row(engine: str, result: dict[str, Any]) -> dict[str, str]:
    titles = {"probe": "Hooks and adapter", "launching": "Preparing launches", "encoding": "Making and sending events"}
    titles |= {"cold": "Ten calls, after a step", "warm": "The same, repeated"}
    medians = {title: np.median([step[name] for step in result["parts"]]) for name, title in titles.items()}
    return {"Engine": _TITLES[engine], "Context": f"{result['context']:,}"} | {
        title: f"{median:,.0f} µs" for title, median in medians.items()
    }


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", nargs="+", choices=_TITLES, default=list(_TITLES))
    parser.add_argument("--contexts", nargs="+", type=int, default=[1000, 10_000, 100_000], metavar="TOKENS")
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--steps", type=int, default=200, help="timed at each context")
    parser.add_argument("--turnover", type=int, default=16, help="one request is replaced every so many steps")
    parser.add_argument("--profile", action="store_true", help="also profile the probe's host time, in further steps")
    plan = vars(parser.parse_args(argv))
    engines = plan.pop("engine")
    results = [(engine, result) for engine in engines for result in measure(engine, plan)]
    reporting.print_table([row(engine, result) for engine, result in results])
    if plan["profile"]:
        reporting.print_table([parts_row(engine, result) for engine, result in results if result["parts"]])
    print("Targets: a p50 of 200 µs and a share of 5% at every context, 10 launches, no sync.")


if __name__ == "__main__":
    # By its name, which `isolated` needs.
    from benchmarks import probe

    probe.main()
