"""The parts of the adapter that need no engine."""

from types import SimpleNamespace

import pytest
import torch

from kvforensics.engines.sglang import runners
from kvforensics.engines.sglang.embeddings import embedding_digests


def request(embeds=None, overrides=None, images=None):
    overrides = overrides and SimpleNamespace(positions=overrides[0], embeds=overrides[1])
    return SimpleNamespace(input_embeds=embeds, positional_embed_overrides=overrides, multimodal_inputs=images)


def test_an_embedding_has_one_digest_however_it_was_sent():
    rows = [[0.5, 1.0], [0.5, -1.0]]
    (_, first), (_, second) = embedding_digests(request(embeds=rows))
    assert first != second
    overrides = [7, 3], torch.tensor(rows, dtype=torch.bfloat16)
    assert embedding_digests(request(overrides=overrides)) == [(3, second), (7, first)]
    assert embedding_digests(request()) == []


@pytest.mark.parametrize(
    "sent",
    [
        {"images": object()},
        {"embeds": [[1.0], [1.0, 2.0]]},
        {"embeds": [["a"]]},
        {"overrides": ([0], torch.zeros(1, 2, device="meta"))},
        {"overrides": ([0, 1], torch.zeros(1, 2))},
    ],
)
def test_a_prompt_that_cannot_be_read_has_no_contents(sent):
    assert embedding_digests(request(**sent)) is None


def built(name, **attributes):
    return type(name, (SimpleNamespace,), {})(**attributes)


BATCH = SimpleNamespace(
    forward_mode=None, input_ids=None, positions=torch.arange(3), out_cache_loc=torch.tensor([5, 6, 0])
)


@pytest.mark.parametrize(
    ("backend", "is_read"),
    [("BreakableCudaGraphBackend", True), ("FullCudaGraphBackend", False), ("BreakableNPUGraphBackend", False)],
)
def test_only_known_prefill_graphs_have_their_tables_read(backend, is_read):
    inputs = runners.from_load_batch(built("PrefillCudaGraphRunner", backend=built(backend), raw_num_tokens=2), BATCH)
    assert (inputs.gap is None) == is_read
    assert inputs.out_cache_loc.tolist() == ([5, 6] if is_read else [5, 6, 0])


def test_a_platforms_own_runner_is_not_taken_for_the_one_it_extends():
    assert runners.from_load_batch(built("OwnEagerRunner"), BATCH) is None
    assert runners.DecodeGraphInputs().after_replay(built("XPUGraphRunner"), BATCH) is None
    assert "not read" in runners.from_forward_batch(BATCH).gap
