"""What only a GPU can show. These need torch, Triton and Transformers, and nothing else of an engine's."""

import contextlib
import sys

import numpy as np
import pytest
import torch

import kvforensics
from kvforensics.events.model import Kind
from kvforensics.events.runs import expand
from kvforensics.probe.device.buffers import upload
from kvforensics.probe.device.hashing import SlotHasher
from kvforensics.probe.device.torch_ops import TorchOps
from tests.probe.conftest import INTERPRETED
from tests.probe.fake_engine import SHAPES, SLOTS, Engine
from tests.support import ROOT, cli, run

pytestmark = pytest.mark.skipif(INTERPRETED or not torch.cuda.is_available(), reason="needs a GPU")
on_gpu = pytest.mark.parametrize("memory", ["cuda-torch", "cuda-triton"], indirect=True)

FORK = """
import gc, os
from tests.probe.fake_engine import Engine
engine = Engine("cuda", "pages")
engine.churn(5)
gc.collect()
if (child := os.fork()) == 0:
    del engine
    gc.collect()
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
engine.churn(5)
assert engine.recorded()[0] == engine.truth
"""
SERVE = """
import torch, transformers
sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
model = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(vocab_size=64, **sizes)).cuda()
model.generate_batch(
    [[1] * 300 + [number] * number for number in range(1, 20)],
    transformers.GenerationConfig(do_sample=False, eos_token_id=-1, max_new_tokens=20),
    transformers.ContinuousBatchingConfig(
        num_blocks=64, max_batch_tokens=512, use_cuda_graph=True, use_async_batching=True
    ),
)
"""


@contextlib.contextmanager
def no_syncs():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def keep_busy():
    """For about a second."""
    torch.cuda._sleep(2_000_000_000)


@on_gpu
@pytest.mark.parametrize("shape", SHAPES)
def test_no_step_waits_for_the_device(memory, shape):
    engine = Engine(memory.device, shape)
    with no_syncs():
        engine.churn(50)
        engine.drain()
    assert engine.recorded()[0] == engine.truth


@pytest.mark.parametrize("memory", ["cuda-triton"], indirect=True)
def test_the_host_runs_ahead_of_a_busy_device_and_takes_none_of_its_memory(memory):
    """Torch does not see a sync that Triton or the driver makes. A device that is still busy afterwards does."""
    engine = Engine(memory.device, "overlay")
    request = engine.admit()
    batches = []
    for number in range(1, 21):
        batches.append(engine.batch({request: 1}))
        engine.note(number, {request: 1})
    torch.cuda.reset_peak_memory_stats()
    keep_busy()
    for batch in batches:
        engine.probe.step(batch)
    assert len(engine.probe.source.d2h_queue.waiting) >= 20
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
    assert engine.recorded()[0] == engine.truth


@on_gpu
def test_a_large_receipt_does_not_wait_for_a_busy_device(memory):
    """The driver stages a small copy from pageable memory without waiting, so only a large one shows that."""
    engine = Engine(memory.device, "pages")
    slots = np.arange(100_000) % SLOTS

    def receive():
        engine.probe.receive(1, engine.pool, upload(slots, memory.device), range(len(slots)), transfer="t")

    receive()  # the first use of one of torch's kernels loads it, which may wait
    engine.drain()
    keep_busy()
    busy = torch.cuda.current_stream().record_event()
    receive()
    assert not busy.query()
    engine.drain()
    assert [len(each.digests) for each in engine.events if each.kind == Kind.RECEIVE] == [len(slots)] * 2


def test_a_child_that_is_forked_in_mid_service_lives_and_its_parent_records_on():
    """In a process of its own, where no fixture keeps the device buffers alive."""
    done = run(sys.executable, "-c", FORK, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    assert "CUDA" not in done.stderr


@on_gpu
def test_what_a_graph_writes_and_lists_at_each_replay_is_recorded(memory):
    engine = Engine(memory.device, "pages")
    request = engine.admit()
    engine.step({request: 20})
    given, listed = (torch.zeros(1, 16, dtype=torch.int64, device=memory.device) for _ in range(2))
    slot = given.new_zeros(1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        listed.copy_(given)
        engine.kv.index_add_(0, slot, torch.ones_like(engine.kv[:1]))
    for _ in range(20):
        engine.edit(request)
        batch = engine.batch({request: 1})
        [tables] = batch.attn_metadata
        given[:, : tables.block_table.entries.shape[1]] = tables.block_table.entries
        slot.copy_(tables.slot_mapping)
        with no_syncs():
            graph.replay()
            tables = tables._replace(block_table=tables.block_table._replace(entries=listed))
            engine.note(engine.probe.step(batch._replace(attn_metadata=[tables])), {request: 1})
    assert engine.recorded()[0] == engine.truth
    last = next(each for each in engine.events if (each.kind, each.step) == (Kind.FINGERPRINT, 21))
    assert expand(last.runs).tolist() == slot.tolist()
    assert last.digests.view("i8").tolist() == TorchOps().fingerprints(SlotHasher(engine.kv, ""), slot)[0].tolist()


@on_gpu
def test_nothing_is_launched_while_a_graph_is_captured(memory):
    engine = Engine(memory.device, "packed")
    request = engine.admit()
    graph = torch.cuda.CUDAGraph()
    engine.step({request: 3})
    batch = engine.batch({request: 1})
    with torch.cuda.graph(graph):
        engine.kv.mul_(1)
        engine.probe.step(batch)
    graph.replay()
    engine.step({request: 1})
    assert [step for step, _ in engine.recorded()[0]] == [1, 2]
    assert ["CUDA graph" in why for why in engine.gaps()] == [True]


@on_gpu
def test_a_second_stream_that_runs_ahead_shares_the_buffers_safely(memory):
    forward = torch.cuda.Stream()
    schedule = torch.cuda.Stream()
    arrived = []
    with torch.cuda.stream(forward):
        engine = Engine(memory.device, "overlay")
        keep_busy()
    for number in range(40):
        with torch.cuda.stream(forward):
            engine.churn(1)
        with torch.cuda.stream(schedule):
            engine.probe.source.d2h_queue.submit([torch.full((SLOTS,), number, device=memory.device)], arrived.append)
    with torch.cuda.stream(forward):
        assert engine.recorded()[0] == engine.truth
    assert [set(each.tolist()) for each in arrived] == [{number} for number in range(40)]


@on_gpu
def test_a_pool_names_its_gpu_as_nvml_does(memory):
    pynvml = pytest.importorskip("pynvml")
    pynvml.nvmlInit()
    name = Engine(memory.device, "packed").pool.info()["gpu"]
    assert pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByUUID(name)) == name


@pytest.mark.slow
def test_transformers_with_graphs_and_async_batching_is_clean(tmp_path):
    done = cli("capture", "-o", tmp_path / "capture", "--", sys.executable, "-c", SERVE)
    assert "Triton kernels cannot be used" not in done.stderr
    capture = kvforensics.open(tmp_path / "capture")
    assert (capture.verdict, len(capture.requests)) == ("clean", 19), done.stderr
    assert all("bytes" in witnesses for witnesses in capture.coverage.witnesses)
