"""The metadata of a captured graph is read in place, and does not keep the graph's memory from being reused."""

import weakref
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from kvforensics.engines.sglang.graph_memory import borrowed


class Plan(NamedTuple):
    ratio: int
    rows: torch.Tensor


@dataclass
class Metadata:
    plan: Plan


def test_a_borrowed_tensor_shows_later_writes_and_owns_nothing():
    graph_pool = np.zeros((3, 4), np.int32)
    allocation = graph_pool[:]
    is_allocated = weakref.ref(allocation)
    metadata = borrowed(Metadata(Plan(4, torch.from_numpy(allocation)[1:, 2])))
    del allocation
    assert is_allocated() is None
    graph_pool[:] = np.arange(12).reshape(3, 4)
    assert (metadata.plan.ratio, metadata.plan.rows.tolist()) == (4, [6, 10])
