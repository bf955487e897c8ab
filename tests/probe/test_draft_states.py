"""A step that verifies drafts reads two states, and one more may be saved after it."""

import torch

from kvforensics.events.model import Kind
from kvforensics.events.runs import expand
from kvforensics.probe.step.recurrent_state import StateIndices, state_pool
from tests.probe.fake_engine import Engine


def test_the_convolutions_state_and_a_saved_state_are_recorded_at_their_own_positions():
    engine = Engine("cpu", "pages")
    pool = engine.probe.add_pool(state_pool("state", 6, [torch.randn(6, 8)]))
    recorder = engine.probe.recurrent_state_recorder(pool)
    request = engine.admit()
    engine.lengths[request] = 7
    batch = engine.batch({request: 2})
    step = engine.probe.step(batch)
    first, second, cached, start, nowhere = torch.tensor([[3], [4], [5], [7], [0]])
    states = StateIndices(second, second, start, start + 2, nowhere, nowhere, 0, torch.tensor([[3, 4]]))
    recorder.record(step, batch, states._replace(conv_reads=(first, start - 1)))
    recorder.record_saves(step, [request], first, cached, start + 1)
    recorder.record_saves(step, [request], first, nowhere, start + 1)
    engine.drain()

    tables = {}
    accesses = []
    for event in (event for event in engine.events if event.pool == pool.number):
        slots = expand(event.runs).tolist()
        if event.kind == Kind.TABLE:
            tables[event.at] = slots
        elif event.kind == Kind.READ:
            accesses.append(("read", event.at, tables[event.at]))
        elif event.kind == Kind.WRITE:
            accesses.append(("write", event.at, slots))
    assert accesses == [
        ("read", 5, [3]),
        ("read", 6, [4]),
        ("write", 7, [3]),
        ("write", 8, [4]),
        ("read", 7, [3]),
        ("write", 7, [5]),
    ]
