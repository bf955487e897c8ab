"""The faults that other tests plant, in their set-ups, under `--guard`."""

import importlib

import pytest

from tests.engines.vllm.engine import OLD
from tests.engines.vllm.guarded import check_only_stopped, guarded_script

pytestmark = [pytest.mark.engine, pytest.mark.vllm]

# By name: the test, its arguments, and for each victim the number of tokens that come before its wrong read.
SET_UPS = {
    "stale entry, two ranks": (
        "faults.test_a_cache_entry_that_outlives_its_block_is_one_finding_on_two_ranks",
        (),
        {"again": 0},
    ),
    "adapter": ("faults.test_an_adapter_is_its_weights_under_any_name_or_id", (), {"blue": 0}),
    "window": ("faults.test_a_stale_entry_in_a_window_counts_only_while_it_is_in_reach", (), {"reader": 1}),
    "recurrent state": (
        "faults.test_a_stale_entry_and_a_dummy_run_reach_a_recurrent_state",
        (),
        {"live": 3, "reader": 1, "writer": 29},
    ),
    "leftover state": ("faults.test_a_one_token_prompt_starts_from_the_state_that_another_left", (OLD,), {"after": 0}),
    "unknown backend": ("features.test_an_unknown_backend_is_a_gap_in_which_leaks_are_still_found", (), {"reader": 1}),
    "checkpoint": ("newest_release.test_a_checkpoint_whose_block_is_in_no_table", (), {"reader": 0}),
    "chunked attention": (
        "chunked_local.test_a_stale_entry_counts_only_within_the_chunk_that_is_read",
        (),
        {"reader": 1},
    ),
    "ROCm": (
        "rocm.test_a_stale_row_is_found_and_the_rest_is_verified",
        ("tiny", "rocm.attention", set()),
        {"reader": 1},
    ),
    "sparse attention": ("sparse.test_sparse_attention_in_fp8_with_mtp", (), {"reader": 1}),
    "microbatches": (
        "microbatches.test_a_microbatch_reads_only_what_it_or_an_earlier_one_wrote",
        (),
        {"early": 0, "reader": 1},
    ),
    "decode context parallel": (
        "context_parallel.test_each_rank_answers_for_the_positions_that_it_stores",
        (),
        {"overreader": 1, "reader": 1},
    ),
    "prefill context parallel": (
        "context_parallel.test_each_rank_answers_for_the_pieces_of_a_batch_that_it_computes",
        (),
        {"reader": 1},
    ),
    "Qwen 3.5": ("drafts.test_qwen_3_5_with_mtp_and_images", (), {"forgetful": None}),
    "states and host memory": (
        "drafts.test_states_for_three_drafts_beside_a_window_and_host_memory",
        (),
        {"forgetful": None},
    ),
    "Gemma 4": ("drafts.test_gemma_4_with_an_assistant_that_reads_its_kv", (), {"reader": 0}),
    "Mamba 2": ("drafts.test_mamba_2_with_ngram_drafts", (), {"forgetful": None}),
    "DeepSeek V4": (
        "pooled_kv.test_deepseek_v4_with_dspark_drafts",
        (),
        # "row-reader" is no victim: the block that it would hit was evicted when "page-reader" was stopped.
        {"state-reader": 1, "page-reader": 1},
    ),
    "GLM-5 Flash": ("pooled_kv.test_glm_5_flash_with_mtp_drafts", (), {"row-reader": 0, "tail-reader": 1}),
}


class SetUp(Exception):
    """Has the arguments with which a test starts its engine."""


def set_up_of(test, arguments, folder, monkeypatch):
    def intercept(*given, **options):
        raise SetUp(given, options)

    module_name, _, function = test.partition(".")
    module = importlib.import_module(f"tests.engines.vllm.test_{module_name}")
    monkeypatch.setattr(module, "script", intercept)
    with pytest.raises(SetUp) as raised:
        getattr(module, function)(folder, *arguments)
    return raised.value.args


@pytest.mark.parametrize("name", SET_UPS)
def test_only_the_victims_are_stopped(tmp_path, monkeypatch, name):
    test, arguments, victims = SET_UPS[name]
    (folder, release, rounds, *sizes), options = set_up_of(test, arguments, tmp_path, monkeypatch)
    served = guarded_script(folder, release, rounds, *sizes, **options)
    if "forgetful" in victims:  # the plant waits for a draft to be accepted, and notes where that was
        position = served.noted("forgotten")[0]["position"]
        victims = {"forgetful": position + 2 - len(served.replies["forgetful"]["prompt"])}
    check_only_stopped(served, rounds, victims, has_gap=name == "unknown backend")
