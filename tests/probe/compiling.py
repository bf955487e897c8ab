"""Compile every kernel as a launch would, for GPUs that are not here. Print what was compiled, by target."""

import itertools
import json
import sys
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from kvforensics.probe.cache.attention_metadata import AttentionMetadata
from kvforensics.probe.cache.block_table import RaggedBlockTable
from kvforensics.probe.device import pointer_table
from kvforensics.probe.device.buffers import device_buffers
from kvforensics.probe.device.hashing import SlotHasher
from kvforensics.probe.device.kernel_args import DiffTablesJob, PackRowsJob
from kvforensics.probe.device.kernels import self_test
from kvforensics.probe.device.kernels.triton_ops import TritonOps
from tests.probe.fake_engine import SHAPES, Engine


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


def launch_all_shapes(ops):
    """Triton would compile anew for a size of 1, for a multiple of 16, and for another type or alignment."""
    device_buffers(torch.device("cpu")).ops = ops
    for size, shape in zip((1, 2, 16, 17, 32), SHAPES, strict=True):
        engine = Engine("cpu", shape)
        engine.step({engine.admit(): size for _ in range(size)})
        rows = engine.tensor(range(size + 1))[1:]
        table = engine.tensor(range(size * size)).view(size, size)
        mapping = rows if size % 2 else None
        bounds = torch.empty(size + 1, dtype=torch.int64)
        ops.pack_rows(
            PackRowsJob(table, rows, rows, size - 1, mapping, np.arange(size), bounds, table.int().flatten()[1:])
        )


def launch_all_caches(ops):
    """Every alignment of a cache's rows, with the kernel's own tensors at odd addresses, and a full-size state."""
    for height, width, start in itertools.product((1, 2, 3, 4), (1, 2, 3, 4, 6, 16), (0, 1, 2)):
        hasher = SlotHasher(torch.zeros(4, height, 32, dtype=torch.uint8)[..., start : start + width], "")
        hasher.weights = shifted(hasher.weights)
        hasher.factors = shifted(hasher.factors)
        hasher.pointers = hasher.pointers._replace(table=shifted(hasher.pointers.table))
        ops.fingerprints(hasher, torch.arange(width))
    ops.fingerprints(SlotHasher(torch.empty(1, 5 << 20, dtype=torch.uint8), ""), torch.arange(1))


def launch_extremes(ops):
    """Sizes past 32 bits, and tensors that are not aligned to 16 bytes."""
    rows = torch.arange(2)
    bounds = shifted(torch.arange(3))
    table = torch.zeros(1, dtype=torch.int32).expand(2, 1 << 33)
    ops.pack_rows(PackRowsJob(table, rows, rows, 1 << 32, None, np.arange(2), bounds, rows.int()))
    tables = AttentionMetadata(None, rows, RaggedBlockTable(bounds, rows), rows, bounds)
    ops.diff_tables(DiffTablesJob(tables, rows, rows, np.arange(2), 1, rows, 1, shifted(rows.int()), shifted(rows)))


def shifted(tensor):
    return torch.cat([tensor[:1], tensor])[1:]


def launch_as_another_release(device):
    """Its kernels have the same source, but read their table of pointers otherwise."""
    with mock.patch.object(pointer_table, "HEADER_WORDS", pointer_table.HEADER_WORDS + 1):
        TritonOps(device, fail).fingerprints(SlotHasher(torch.zeros(4, 4), ""), torch.arange(1))


def main():
    driver = Driver()
    run = JITFunction.run
    cpu = torch.device("cpu")
    built = {}
    triton.runtime.driver.set_active(driver)

    def compile_only(self, *args, grid, warmup):
        kernel = run(self, *args, grid=grid, warmup=True)
        built[kernel.hash] = kernel.name, kernel.metadata.target.arch, len(kernel.asm["cubin"])

    JITFunction.run = compile_only
    report = {}
    for driver.capability in map(int, sys.argv[1:]):
        ops = TritonOps(cpu, fail)
        self_test.run_all_kernels(ops, cpu)
        at_start = list(built.values())
        launch_all_shapes(ops)
        launch_all_caches(ops)
        launch_extremes(ops)
        later = list(built.values())[len(at_start) :]
        launch_as_another_release(cpu)
        its_own = list(built.values())[len(at_start) + len(later) :]
        report[driver.capability] = {"at start": at_start, "later": later, "another release": its_own}
        built.clear()
    print(json.dumps(report))


if __name__ == "__main__":
    main()
