"""The parts of the adapter that need no engine."""

from types import SimpleNamespace

import pytest
import torch

from kvforensics.engines.sglang import runners, sent_inputs
from kvforensics.engines.sglang.embeddings import embedding_digests
from kvforensics.engines.sglang.media import FIRST_PAD_VALUE, MediaTracker
from kvforensics.engines.sglang.requests import token_ids
from kvforensics.engines.sglang.sent_inputs import SentInputs


def request(embeds=None, overrides=None, sent=None, **more):
    overrides = overrides and SimpleNamespace(positions=overrides[0], embeds=overrides[1])
    req = SimpleNamespace(
        input_embeds=embeds, positional_embed_overrides=overrides, time_stats=SimpleNamespace(), **more
    )
    if sent:
        sent_inputs.attach(req, sent)
    return req


def test_an_embedding_has_one_digest_however_it_was_sent():
    rows = [[0.5, 1.0], [0.5, -1.0]]
    first, second = embedding_digests(request(embeds=rows)).values()
    assert first != second
    overrides = [7, 3], torch.tensor(rows, dtype=torch.bfloat16)
    assert embedding_digests(request(overrides=overrides)) == {3: second, 7: first}
    assert embedding_digests(request()) == {}


def test_overrides_on_a_device_have_the_digests_that_the_front_end_took():
    overrides = [7, 3], torch.zeros(2, 2, device="meta")
    assert embedding_digests(request(overrides=overrides, sent=SentInputs([], [11, 12]))) == {7: 11, 3: 12}


@pytest.mark.parametrize(
    "sent",
    [
        {"embeds": [[1.0], [1.0, 2.0]]},
        {"embeds": [["a"]]},
        {"overrides": ([0], torch.zeros(1, 2, device="meta"))},
        {"overrides": ([0, 1], torch.zeros(1, 2))},
    ],
)
def test_a_prompt_that_cannot_be_read_has_no_contents(sent):
    assert embedding_digests(request(**sent)) is None


def described(items, digests, pads, session=None):
    """`pads` are the positions that have a pad value, of 10."""
    tokens = [FIRST_PAD_VALUE + 5 if position in pads else 7 for position in range(10)]
    inputs = SimpleNamespace(mm_items=items) if items else None
    req = request(sent=SentInputs(digests, []), multimodal_inputs=inputs, origin_input_ids=tokens, session=session)
    return MediaTracker(None, "media").describe(req)


def item(*offsets):
    return SimpleNamespace(offsets=offsets, hash=1)


def test_a_video_counts_from_its_first_frame_and_a_session_keeps_it():
    video = item((1, 2), (4, 5))
    assert described([video], [11], {1, 2, 4, 5}) == ({1: 11}, [(1, 3), (4, 6)])
    later_turn = described([video, item((8, 8))], [12], {1, 2, 4, 5, 8}, session=object())
    assert later_turn.digests == {1: 11, 8: 12}


@pytest.mark.parametrize(
    ("items", "digests", "pads"),
    [
        pytest.param([item((1, 2))], [], {1, 2}, id="the front end is not recorded"),
        pytest.param([item((1, 2))], [None], {1, 2}, id="it could not read the item"),
        pytest.param([item()], [11], {1, 2}, id="the model places the item itself"),
        pytest.param([item((1, 2))], [11], {1, 2, 3}, id="the model has widened the item"),
        pytest.param([], [], {1, 2}, id="a session has dropped the item"),
    ],
)
def test_an_item_whose_content_or_place_is_unknown_is_not_described(items, digests, pads):
    assert described(items, digests, pads, session=object()) is None


def test_the_tokens_of_a_hit_have_no_hash_of_an_image():
    req = SimpleNamespace(origin_input_ids=[5, FIRST_PAD_VALUE + 2**60, 6], output_ids=[8])
    assert token_ids([req], 0, 1, 4).tolist() == [0, 6, 8]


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
