"""What a step asks of the device, counted without one."""

import functools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from kvforensics.collector.steps import steady_decode
from kvforensics.events import wire
from kvforensics.probe.cache.attention_metadata import AttentionMetadata
from kvforensics.probe.cache.block_table import PagedBlockTable, RaggedBlockTable
from kvforensics.probe.cache.layered import LayeredKV
from kvforensics.probe.device import buffers, kernel_args
from kvforensics.probe.device.hashing import SlotHasher
from kvforensics.probe.device.torch_ops import TorchOps
from tests.probe.fake_engine import SHAPES, Engine


class Launches(TorchDispatchMode):
    """With Triton each call of a `TorchOps` method is one launch. So is each operator outside them, a sync included."""

    def __init__(self, ops):
        super().__init__()
        self.names = []
        self.copied = 0
        self._ops = ops

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.is_view:
            self.names.append(str(operator))
        return operator(*args, **kwargs or {})

    def __getattr__(self, name):
        if name.startswith("prepare_"):
            return functools.partial(getattr(TorchOps, name), self)
        method = getattr(self._ops, name)

        def launch(*arguments):
            self.names.append(name)
            self.copied += arguments[0].nbytes if name == "copy" else 0
            with _disable_current_modes():
                method(*arguments)

        return launch


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
def test_a_steady_step_is_four_launches_and_copies_the_same_at_any_context(monkeypatch, shape):
    memory = buffers.device_buffers(torch.device("cpu"))
    costs = []
    monkeypatch.setattr(memory, "ops", launches := Launches(memory.ops))
    for context in (10, 10_000):
        engine = Engine("cpu", shape)
        requests = [engine.admit() for _ in range(4)]
        engine.step(dict.fromkeys(requests, context))
        for _ in range(7):
            batch = engine.batch(dict.fromkeys(requests, 1))
            launches.names = []
            launches.copied = 0
            with launches:
                engine.probe.step(batch)
            costs.append((launches.names[:], launches.copied))
    step = ["copy", "diff_tables", "fingerprint", "copy"]
    sweep = ["copy", "fingerprint", "copy"]
    assert [names for names, _ in costs] == 2 * [*[step] * 6, step + sweep]
    assert costs[:6] == costs[7:13]
    assert costs[0][1] < 4096


def test_a_repeated_step_uploads_nothing(monkeypatch):
    memory = buffers.device_buffers(torch.device("cpu"))
    monkeypatch.setattr(memory, "ops", launches := Launches(memory.ops))
    engine = Engine("cpu", "pages")
    request = engine.admit()
    engine.step({request: 5})
    replay = engine.graph([request])
    replay()
    launches.names = []

    def step(inputs):
        with launches:
            return engine.probe.step(inputs)

    replay(step)
    assert launches.names == ["diff_tables", "fingerprint", "copy"]


def test_a_step_within_a_graphs_capture_touches_nothing_and_becomes_a_gap(monkeypatch):
    engine = Engine("cpu", "packed")
    request = engine.admit()
    with monkeypatch.context() as capturing:
        capturing.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        capturing.setattr(engine.probe.source, "d2h_queue", None)
        engine.probe.step(engine.batch({request: 3})._replace(input_ids=SimpleNamespace(is_cuda=True)))
    engine.step({request: 1})
    assert engine.recorded()[0] == engine.truth
    assert ["CUDA graph" in why for why in engine.gaps()] == [True]


@pytest.mark.slow
def test_torchs_version_needs_no_value_from_the_device():
    """Tensors on the meta device have no values, so whatever would wait for one raises."""

    def tensor(*shape, dtype=torch.int64):
        return torch.zeros(shape, dtype=dtype, device="meta")

    ops = TorchOps()
    table = tensor(2, 8, dtype=torch.int32)
    rooms = np.array([8, 8])
    words = tensor(200)
    staged = RaggedBlockTable(tensor(3), tensor(20, dtype=torch.int32))
    ops.pack_rows(
        kernel_args.PackRowsJob(table, tensor(2), tensor(2), 0, tensor(9), rooms, staged.kv_indptr, staged.entries)
    )
    tables = AttentionMetadata(
        None, None, staged, tensor(2), tensor(3), backend_tables=[PagedBlockTable(table, 2), staged], window_left=3
    )
    ops.diff_tables(
        kernel_args.DiffTablesJob(tables, tensor(2), tensor(2), rooms, 8, words, 0, staged.entries, tensor(9))
    )
    kv = LayeredKV([[tensor(8, 4, dtype=torch.float16)]], torch.float16, [tensor(4, 2, 4, dtype=torch.float16)])
    assert ops.fingerprints(SlotHasher(kv, ""), tensor(3))[0].shape == (3,)
    with pytest.raises(RuntimeError):
        tables.request_slots(0)


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
def test_the_shortcut_for_steady_steps_changes_no_event(monkeypatch, shape):
    def events(is_steady):
        monkeypatch.setattr(steady_decode, "is_steady", is_steady)
        engine = Engine("cpu", shape)
        engine.pool.trash = 5
        engine.churn(300)
        for event in engine.events:
            event.time = 0
        return [wire.encode([event]) for event in engine.events]

    taken = []
    is_steady = steady_decode.is_steady
    assert events(lambda *given: taken.append(is_steady(*given)) or taken[-1]) == events(lambda *given: False)
    assert sum(taken) > 20
