"""The benchmarks that need no rig still run. Each exits unless it finds exactly the leaks that it planted, if any."""

import sys

import pytest

from tests.support import ROOT, run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "shown"),
    [
        ("checker --tokens 3000000 --repeats 1", "found exactly the 3 planted leaks"),
        ("collector --steps 1000 --batch 16 --traffic decoding", "| decoding | 1"),
        ("collector --steps 3000 --batch 16 --keep 100M", "| 20 | 20 |"),
        ("logs --rows 2000", "| `first-hour`, chats | 2,000 |"),
        ("guard --engine transformers --batch 8 --rounds 2 --steps 8 --step-ms 1", " steps |"),
    ],
)
def test_a_benchmark_runs(command, shown):
    name, *options = command.split()
    result = run(sys.executable, "-m", f"benchmarks.{name}", *options, cwd=ROOT)
    assert result.returncode == 0, result.stderr
    assert shown in result.stdout
