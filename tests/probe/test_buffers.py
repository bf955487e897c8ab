"""The probe's preallocated memory: allocation and reuse, and the fallback from Triton to torch."""

import gc
import os
import random
import sys
import weakref
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from kvforensics.probe.device import allocator, buffers
from kvforensics.probe.device.d2h_queue import DeviceToHostQueue
from kvforensics.probe.step.shadow_table import ShadowFull, ShadowMemory, ShadowTable
from tests.probe.fake_engine import Engine

CPU = torch.device("cpu")


class Event:
    passed = False

    def query(self):
        return self.passed


def test_no_word_is_allocated_again_while_the_host_or_the_device_has_it():
    rng = random.Random(0)
    memory = allocator.PinnedAllocator(1000, CPU, mirrored=True)
    lent = deque()
    inside = 0
    for number in range(3000):
        allocation = memory.allocate(rng.choice([0, 1, 16, 100, 300, 1200 if number % 50 == 0 else 5]))
        allocation.array[:] = number
        allocation.event = Event()
        inside += np.shares_memory(allocation.array, memory._array)
        lent.append(
            SimpleNamespace(number=number, array=allocation.array, allocation=allocation, fence=allocation.event)
        )
        del allocation
        for each in lent:
            assert (each.array == each.number).all()
            each.allocation = each.allocation if rng.random() < 0.5 else None
            each.fence.passed |= rng.random() < 0.5
        lent = deque(each for each in lent if each.allocation or not each.fence.passed)
    assert inside > 2000


def test_memory_for_a_device_that_never_catches_up_is_bounded(monkeypatch):
    monkeypatch.setattr(allocator, "_MAX_OVERFLOW_WORDS", 250)
    memory = allocator.PinnedAllocator(128, CPU, mirrored=False)
    held = [memory.allocate(100) for _ in range(3)]
    with pytest.raises(BufferError):
        memory.allocate(100)
    held.clear()
    assert len(memory.allocate(100).array) == 100


def test_downloads_of_any_type_arrive_in_order_with_the_values_that_they_had(memory, monkeypatch):
    if memory.device == CPU:
        monkeypatch.setattr(
            memory, "record_event", lambda allocation: SimpleNamespace(query=lambda: random.random() < 0.3)
        )
        monkeypatch.setattr("kvforensics.probe.device.d2h_queue.start_copy", memory.download)
    d2h_queue = DeviceToHostQueue()
    arrived = []
    buffer = torch.zeros(3, 3, dtype=torch.int32, device=memory.device)
    for _ in range(50):
        parts = [buffer.add_(1)[:, 0], buffer[0, 0].long(), buffer > 25, buffer[:0], buffer[0].long()]
        d2h_queue.submit(parts, lambda *arrays: arrived.append(arrays))
        d2h_queue.poll()
    while d2h_queue.waiting:
        d2h_queue.poll()
    expected = [[[n] * 3, n, [[n > 25] * 3] * 3, [], [n] * 3] for n in range(1, 51)]
    assert [[array.tolist() for array in arrays] for arrays in arrived] == expected


def test_an_upload_goes_through_the_reserved_pinned_memory(memory, monkeypatch):
    sources = []
    copy = memory.ops.copy
    monkeypatch.setattr(memory.ops, "copy", lambda target, source: sources.append(source) or copy(target, source))
    uploaded = [memory.upload(np.arange(count, dtype=np.int32)) for count in (3, 0, 5)]
    assert [each.tolist() for each in uploaded] == [[0, 1, 2], [], [0, 1, 2, 3, 4]]
    assert np.shares_memory(sources[-1].numpy(), memory.pinned._array)
    assert memory.device == CPU or sources[-1].is_pinned()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_neither_uses_nor_frees_what_its_parent_has_of_cuda(monkeypatch):
    gpu = torch.device("cuda", 0)
    monkeypatch.setattr(buffers, "_buffers", {gpu: buffers.DeviceBuffers(CPU)})
    buffers._buffers[gpu].device = gpu
    pinned = weakref.ref(buffers._buffers[gpu].pinned)
    gc.collect()  # on a GPU, the child must not free what earlier tests have left
    if (child := os.fork()) == 0:
        gc.collect()
        os._exit(0 if pinned() is not None and not buffers._buffers else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_regions_never_overlap_and_scattered_room_is_gathered():
    rng = random.Random(0)
    space = ShadowMemory(torch.empty(60_000))
    lengths = []
    shadow = ShadowTable(space, 1)
    for _ in range(500):
        rows = [row for row in range(len(lengths)) if rng.random() < 0.8]
        lengths = [lengths[row] + 300 for row in rows] + [rng.randrange(9000) for _ in range(2)]
        try:
            plan = shadow.assign_regions(np.array([*rows, -1, -1]), 300, np.array(lengths).copy)
        except ShadowFull:
            assert sum(length + 64 + 2049 for length in lengths) >= 60_000
            lengths = []
            continue
        places, rooms = plan.columns[:2, np.argsort(plan.columns[0])]
        assert (plan.columns[1] >= lengths).all()
        assert (np.append(1, places + rooms) <= np.append(places, 60_000)).all()
    shadow.clear()
    assert space.free_list.allocate(59_999) == 1


def test_a_later_session_takes_over_the_shadow_and_one_beside_it_gets_its_own(memory):
    def started(seed):
        engine = Engine(memory.device, "packed", seed)
        engine.churn(3)
        return engine

    first = started(0)
    first.probe.source.link.open = False
    second = started(0)
    assert len(memory._table_buffers[False]) == 1
    third = started(1)
    second.churn(3)
    assert len(memory._table_buffers[False]) == 2
    assert all(engine.recorded()[0] == engine.truth for engine in (second, third))


def test_a_kernel_that_fails_in_a_step_is_replaced_by_torch_and_nothing_is_lost(memory, monkeypatch, capsys):
    if not hasattr(memory.ops, "working"):
        pytest.skip("has no kernels")
    engine = Engine(memory.device, "overlay")
    engine.churn(4)
    monkeypatch.setattr("kvforensics.probe.device.kernels.tables.diff_tables", None)
    engine.churn(8)
    assert engine.recorded()[0] == engine.truth
    assert capsys.readouterr().err.count("the Triton kernels cannot be used") == 1
    memory.ops.working = True


@pytest.mark.parametrize("trouble", ["absent", "no driver", "wrong results"])
def test_kernels_that_cannot_start_are_replaced_by_torch(monkeypatch, capsys, trouble):
    monkeypatch.setenv(buffers.KERNELS_VARIABLE, "triton")
    monkeypatch.setattr(buffers, "_buffers", {})
    if trouble == "absent":
        for name in [name for name in sys.modules if name.startswith("kvforensics.probe.device.kernels")]:
            monkeypatch.delitem(sys.modules, name)
        monkeypatch.setitem(sys.modules, "triton", None)
    elif trouble == "wrong results":
        monkeypatch.setattr("kvforensics.probe.device.kernels.triton_ops.TritonOps._launch", lambda *given: True)
    for _ in range(2):
        engine = Engine("cpu", "pages")
        engine.churn(5)
        assert engine.recorded()[0] == engine.truth
    assert capsys.readouterr().err.count("the Triton kernels cannot be used") == 1


@pytest.mark.parametrize(
    ("name", "value"),
    [(buffers.SHADOW_MIB_VARIABLE, "0"), (buffers.SHADOW_MIB_VARIABLE, "1G"), (buffers.KERNELS_VARIABLE, "fast")],
)
def test_a_bad_setting_is_named_and_ignored(monkeypatch, capsys, name, value):
    monkeypatch.setenv(name, value)
    monkeypatch.setattr(buffers, "_buffers", {})
    engine = Engine("cpu", "pages")
    engine.churn(2)
    assert engine.recorded()[0] == engine.truth
    assert f"{name} must be" in capsys.readouterr().err
