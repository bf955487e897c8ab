"""Compile every kernel as a launch would, for GPUs that are not here. Print what was compiled, by target."""

import json
import sys

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from kvforensics.probe.hashing import Hasher
from kvforensics.probe.kernels import trial
from kvforensics.probe.kernels.work import TritonWork
from kvforensics.probe.orders import Staging
from kvforensics.probe.reserve import reserve
from tests.probe.traffic import SHAPES, Engine


class Driver:
    """Triton's own binder and cache decide what to compile. Nothing is launched."""

    capability = 0

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


def fail(error):
    raise error


def launch_all_shapes(work):
    """Triton would compile anew for a size of 1, for a multiple of 16, and for another type or alignment."""
    reserve(torch.device("cpu")).work = work
    for size, shape in zip((1, 2, 16, 17, 32), SHAPES, strict=True):
        engine = Engine("cpu", shape)
        engine.step({engine.admit(): size for _ in range(size)})
        rows, table = engine.tensor(range(size + 1))[1:], engine.tensor(range(size * size)).view(size, size)
        mapping, bounds = rows if size % 2 else None, torch.empty(size + 1, dtype=torch.int64)
        work.stage(Staging(table, rows, rows, size - 1, mapping, np.arange(size), bounds, table.int().flatten()[1:]))


def main():
    driver, run, cpu, built = Driver(), JITFunction.run, torch.device("cpu"), {}
    triton.runtime.driver.set_active(driver)

    def compile_only(self, *args, grid, warmup):
        kernel = run(self, *args, grid=grid, warmup=True)
        built[kernel.hash] = kernel.name, kernel.metadata.target.arch, len(kernel.asm["cubin"])

    JITFunction.run = compile_only
    report = {}
    for driver.capability in map(int, sys.argv[1:]):
        work = TritonWork(cpu, fail)
        trial._results(work, cpu)
        at_start = list(built.values())
        launch_all_shapes(work)
        in_steps = list(built.values())[len(at_start) :]
        for shape in ((1, 1), (2, 2), (4, 1), (3, 2), (1, 6)):
            Hasher(torch.zeros(4, shape[0], 8, dtype=torch.uint8)[..., : shape[1]], "", work)
        report[driver.capability] = {"at start": at_start, "in steps": in_steps, "all": list(built.values())}
        built.clear()
    print(json.dumps(report))


if __name__ == "__main__":
    main()
