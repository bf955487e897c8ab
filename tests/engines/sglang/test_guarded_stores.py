"""The host tier, stores and the embedding cache under the guard, judged by what the clients received."""

import pytest

import kvforensics
from tests.engines.sglang import image_models, images, stores
from tests.engines.sglang.incident import GUARD
from tests.engines.sglang.scenarios import prompt
from tests.engines.sglang.servers import isolated
from tests.engines.sglang.test_guarded_transfers import assert_stopped, healthy_tokens
from tests.engines.sglang.test_stores import hits, tokens

pytestmark = [pytest.mark.engine, pytest.mark.sglang]


def assert_only_stopped(replies, *names):
    assert {name for name, reply in replies.items() if reply["status"] != 200} == set(names)
    for name in names:
        assert_stopped(replies[name])


def savers(folder):
    """The requests whose KV a stand-in store was given."""
    return set((folder / "saves").read_text().split())


def test_wrong_pages_in_the_host_tier_and_in_storage(tmp_path):
    replies, tainted_pages_saved = isolated(stores.wrong_tiers, tmp_path, *GUARD)
    assert_only_stopped(replies, "b-fault", "e-longer", "f-loaded")
    assert tainted_pages_saved == 0
    for name, length in (("b-fault-retry", 70), ("e-longer-retry", 200), ("f-loaded-retry", 70), ("c-loaded", 70)):
        assert tokens(replies, name) == healthy_tokens(prompt(name[0], length), 4), name
    assert hits(replies, "c-loaded") == [64], "the storage was to stay in use"


@pytest.mark.parametrize(
    "scenario", [(stores.adapters_in_files, "0.5.19"), (stores.adapters_in_flexkv,)], ids=["0.5.19", "FlexKV"]
)
def test_a_retry_bypasses_a_store_whose_keys_omit_the_adapter(tmp_path, scenario):
    replies = isolated(scenario[0], tmp_path, *scenario[1:], *GUARD)
    assert_only_stopped(replies, "b-blue")
    assert hits(replies, "a-again")[0] >= 64
    assert tokens(replies, "a-again") == tokens(replies, "a-red")
    assert hits(replies, "b-blue-retry") == [0]
    if scenario[0] is stores.adapters_in_flexkv:
        assert savers(tmp_path) == replies.keys() - {"b-blue"}


def test_lmcache_loads_the_entry_of_other_tokens(tmp_path):
    replies = isolated(stores.lmcache, tmp_path, *GUARD)
    assert_only_stopped(replies, "b-fault", "e-stale")
    assert hits(replies, "c-loaded", "b-fault-retry", "d-loaded") == [64, 0, 64]
    assert hits(replies, "b-elsewhere", "f-elsewhere") == [0, 80]
    assert hits(replies, "e-elsewhere")[0] <= 64, "only the chunks from before its wrong read were to be saved"
    for name in ("c-loaded", "b-fault-retry", "d-loaded", "b-elsewhere"):
        assert tokens(replies, name) == healthy_tokens(prompt(name[0], 70), 4), name


def test_a_linker_whose_loads_are_short_late_or_wrong(tmp_path):
    replies = isolated(stores.linked, tmp_path, *GUARD)
    assert replies.pop("b-failed")["status"] == 503  # by SGLang itself
    assert_only_stopped(replies, "b-short", "b-late", "b-wrong")
    for name in ("b-loaded", "b-hit", "b-short-retry", "b-late-retry", "b-wrong-retry"):
        assert tokens(replies, name) == healthy_tokens(prompt("b", 70), 4), name
    # SGLang saves what it has loaded again. b-hit brings nothing new.
    assert savers(tmp_path) == replies.keys() - {"b-hit", "b-short", "b-late", "b-wrong"}


def test_decode_offloads_no_tainted_page(tmp_path):
    replies, pages = isolated(stores.decode_offloads, tmp_path, *GUARD)
    assert_only_stopped(replies, "b-fault")
    assert pages == 5 + 4 + 5, "of b, only the pages from prefill were to be saved"
    assert hits(replies, "c-turn-2") == [80]
    assert tokens(replies, "c-turn-2") == healthy_tokens(prompt("c", 79), 8)[4:]

    # Prefill's collector does not know the page that decode saved. Its token goes to decode, and into its own reply.
    unchecked = kvforensics.open(tmp_path / "prefill").outputs
    assert unchecked[["request", "outcome", "tokens"]].to_numpy().tolist() == [["c-turn-2", "unchecked", [0, 1]]]


def test_two_images_with_one_hash(tmp_path):
    image_models.save_qwen3_vl(tmp_path / "model")
    replies = isolated(images.colliding_for_good, tmp_path, *GUARD)
    # a now meets b's image, unless the eviction for b's last step has emptied the cache again.
    again = replies.pop("a-again")
    assert again.get("output_ids", tokens(replies, "a-private")) == tokens(replies, "a-private")
    assert_only_stopped(replies, "b-embedding", "b-hit")
    assert tokens(replies, "b-hit-healthy") != tokens(replies, "a-private")
    for name, healthy in (("b-embedding", "b-embedding-healthy"), ("b-hit", "b-hit-healthy"), ("a-again", "a-private")):
        assert tokens(replies, f"{name}-retry") == tokens(replies, healthy), name
