"""`make gpu-check`: all that needs a GPU, within ten minutes, with no network and no virtual environment.

It uses this Python's torch and Triton, and the wheels that `make gpu-wheels` has fetched. Nothing stays installed.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[2]
FAILED = 1
CANNOT_RUN = 2
_SECONDS = 560
_REHEARSAL_SECONDS = 3600  # Triton's interpreter is slow
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
_GRAPH_TESTS = "tests/engines/transformers/test_graphs.py"
_VERSIONS = """
import platform, torch, transformers, triton
print("Python", platform.python_version(), "torch", torch.__version__, "Triton", triton.__version__, end=" ")
print("Transformers", transformers.__version__)
"""


class Part(NamedTuple):
    title: str
    module: str
    arguments: list[str]
    share: float  # of the whole time, so that a part that hangs leaves the others some


ON_GPU = [
    Part("GPU tests", "pytest", ["tests/probe", "-k", "cuda or test_gpu"], 0.4),
    Part("A planted leak under CUDA graphs", "pytest", [_GRAPH_TESTS, "-k", "cuda"], 0.25),
    Part("Benchmark", "benchmarks.gpu", ["--rounds", "6"], 1),
    Part("The guard's benchmark", "benchmarks.gpu", ["--guard", "--model", "1b", "--rounds", "6"], 1),
]
REHEARSAL = [
    Part("The probe's tests, with kernels interpreted and compiled", "pytest", ["tests/probe"], 1),
    Part("A planted leak, with stand-ins for graphs", "pytest", [_GRAPH_TESTS, "-k", "cpu"], 1),
    Part("Benchmark, on a tiny model", "benchmarks.gpu", ["--device", "cpu"], 1),
    Part("The guard's benchmark, on a tiny model", "benchmarks.gpu", ["--guard", "--device", "cpu"], 1),
]


def has_gpu() -> bool:
    """Asked in another process, so that this one holds none of the device's memory."""
    question = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    return subprocess.run([sys.executable, "-c", question]).returncode == 0


def prepare(wheels: list[Path], site: Path) -> dict[str, str]:
    """Returns the environment in which the wheels and this checkout come before what the machine has."""
    options = ["--quiet", "--no-index", "--no-deps", "--no-compile", "--disable-pip-version-check"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, "--target", site, *wheels], check=True)
    # Some distributions install a package named `tests`, which would hide our folder.
    (site / "tests").mkdir()
    (site / "tests/__init__.py").write_text(f"__path__ = [{str(ROOT / 'tests')!r}]\n")
    ours = {"PYTHONPATH": f"{site}{os.pathsep}{ROOT}", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONUNBUFFERED": "1"}
    inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return inherited | _OFFLINE | ours


def run(command: list[str], environment: dict[str, str], seconds: float) -> str | None:
    """Returns what went wrong."""
    with subprocess.Popen(command, cwd=ROOT, env=environment, stdin=subprocess.DEVNULL, process_group=0) as process:
        try:
            return f"exit status {process.returncode}" if process.wait(max(seconds, 0)) else None
        except subprocess.TimeoutExpired:
            return "out of time"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def skipped_for_no_gpu(report: Path) -> int:
    skips = ElementTree.parse(report).iter("skipped")
    return sum("needs a GPU" in each.get("message", "") for each in skips)


def check(part: Part, environment: dict[str, str], seconds: float, report: Path, on_gpu: bool) -> str | None:
    """Returns what went wrong."""
    command = [sys.executable, "-m", part.module, *part.arguments]
    if part.module != "pytest":
        return run(command, environment, seconds)
    if fault := run([*command, "-q", "--tb=short", f"--junitxml={report}"], environment, seconds):
        return fault
    if on_gpu and (count := skipped_for_no_gpu(report)):
        return f"{count} tests found no GPU"
    return None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheels", type=Path, help="the folder that `make gpu-wheels` has filled")
    parser.add_argument("--rehearse", action="store_true", help="try the same set-up on a CPU; it is no GPU run")
    arguments = parser.parse_args()
    on_gpu = not arguments.rehearse
    allowed = _SECONDS if on_gpu else _REHEARSAL_SECONDS
    deadline = time.monotonic() + allowed
    if on_gpu and not has_gpu():
        print(f"NO GPU: torch in {sys.executable} finds none, so nothing was checked.", file=sys.stderr)
        print("To try the set-up on a CPU: make gpu-rehearsal", file=sys.stderr)
        return CANNOT_RUN
    if not (wheels := sorted(arguments.wheels.resolve().glob("*.whl"))):
        print(f"{arguments.wheels} has no wheels. Run `make gpu-wheels` where there is a network,", file=sys.stderr)
        print("and bring that folder along.", file=sys.stderr)
        return CANNOT_RUN

    lines = []
    failed = False
    with tempfile.TemporaryDirectory() as folder:
        try:
            environment = prepare(wheels, Path(folder, "site"))
            subprocess.run([sys.executable, "-c", _VERSIONS], env=environment, check=True)
        except subprocess.CalledProcessError:
            print("The packages cannot be used; see above. Fetch the wheels for this Python:", file=sys.stderr)
            print(f"make gpu-wheels GPU_PYTHON={sys.version_info.major}.{sys.version_info.minor}", file=sys.stderr)
            return CANNOT_RUN
        for part in ON_GPU if on_gpu else REHEARSAL:
            print(f"\n== {part.title}", flush=True)
            started = time.monotonic()
            seconds = min(allowed * part.share, deadline - started)
            fault = check(part, environment, seconds, Path(folder, "report.xml"), on_gpu)
            failed |= fault is not None
            outcome = f"FAILED, {fault}" if fault else "passed"
            lines.append(f"{part.title}: {outcome} ({time.monotonic() - started:.0f} s)")
    verdict = "FAILED" if failed else "passed"
    lines.append(f"GPU check {verdict}." if on_gpu else f"Rehearsal {verdict}. Nothing ran on a GPU.")
    print("", *lines, sep="\n")
    return FAILED if failed else 0


if __name__ == "__main__":
    sys.exit(main())
