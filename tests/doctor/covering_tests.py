"""For each mode that a recipe has, the test under tests/engines/ENGINE that runs it on the real engine.

The mode's row in the table of modes says which stand-ins that test uses.
"""

from pathlib import Path

import yaml

RECIPES = yaml.safe_load(Path(__file__).with_name("recipes.yaml").read_text())
COVERING_TESTS = {
    "vllm": {
        "gqa": "test_serving.py::test_two_hundred_mixed_requests_are_clean_and_unchanged",
        "tp": "test_faults.py::test_a_cache_entry_that_outlives_its_block_is_one_finding_on_two_ranks",
        "dp": "test_serving.py::test_data_parallel_replicas_and_their_dummy_runs",
        "window": "test_faults.py::test_a_stale_entry_in_a_window_counts_only_while_it_is_in_reach",
        "mla": "test_features.py::test_mixed_traffic_is_clean[latent]",
        "fp8-kv": "test_features.py::test_mixed_traffic_is_clean[as on a GPU]",
        "images": "test_media.py::test_a_reused_uuid_is_found_with_the_default_caches_and_honest_use_is_clean",
        "lora": "test_faults.py::test_an_adapter_is_its_weights_under_any_name_or_id",
        "host-tier": "test_connectors.py::test_a_load_from_host_memory_with_two_blocks_swapped",
        "pd-nixl": "test_connectors.py::test_prefill_and_decode_over_nixl",
        "recurrent": "test_faults.py::test_a_stale_entry_and_a_dummy_run_reach_a_recurrent_state",
        "dcp": "test_context_parallel.py::test_each_rank_answers_for_the_positions_that_it_stores",
        "unequal-tp": "test_nixl.py::test_heads_that_are_split_and_gathered_with_a_sliding_window",
        "lmcache": "test_stores.py::test_lmcache_s_disk_is_clean_and_its_key_omits_the_adapter",
        "multi-connector": "test_stores.py::test_nixl_and_mooncake_s_store_under_a_multi_connector",
        "mooncake-store": "test_stores.py::test_nixl_and_mooncake_s_store_under_a_multi_connector",
        "compressed-kv": "test_pooled_kv.py::test_deepseek_v4_with_dspark_drafts",
        "dspark": "test_pooled_kv.py::test_deepseek_v4_with_dspark_drafts",
        "mtp": "test_drafts.py::test_qwen_3_5_with_mtp_and_images",
        "dsa": "test_sparse.py::test_sparse_attention_in_fp8_with_mtp",
        "dbo": "test_microbatches.py::test_a_microbatch_reads_only_what_it_or_an_earlier_one_wrote",
    },
    "sglang": {
        "gqa": "test_serving.py::test_two_hundred_mixed_requests_are_clean_and_unchanged",
        "tp": "test_features.py::test_a_fault_on_two_ranks_is_one_finding",
        "dp-attention": "test_modes.py::test_data_parallel_attention_with_converted_and_idle_steps",
        "window": "test_features.py::test_a_stale_entry_in_the_sliding_window",
        "mla": "test_features.py::test_a_fault_in_a_gpu_backends_own_copy_of_the_table",
        "dsa": "test_features.py::test_a_fault_in_a_gpu_backends_own_copy_of_the_table",
        "fp8-kv": "test_serving.py::test_fingerprints_cover_fp8_latent_and_indexer_caches_slot_by_slot",
        "host-tier": "test_features.py::test_a_load_from_the_wrong_slots_of_the_host_tier",
        "recurrent": "test_features.py::test_a_recurrent_state_that_is_not_cleared",
        "pd-nixl": "test_transfers.py::test_a_sliding_window_over_nixl",
        "unequal-tp": "test_transfers.py::test_heads_between_unequal_tensor_parallel_sizes",
        "images": "test_images.py::test_an_image_under_the_hash_of_another",
        "pp": "test_parallel.py::test_a_fault_on_all_stages_of_two_nodes_is_one_finding",
        "multi-node": "test_parallel.py::test_a_fault_on_all_stages_of_two_nodes_is_one_finding",
        "prefill-cp": "test_parallel.py::test_interleaved_prefill_where_a_rank_has_no_row_for_a_request",
        "chunked-local": "test_parallel.py::test_a_fault_in_the_tables_of_chunked_local_attention",
        "mtp": "test_drafters.py::test_the_state_after_a_rejected_draft_is_committed",
        "frozen-kv-mtp": "test_drafters.py::test_a_stale_entry_in_the_table_of_an_assistant_that_reads_frozen_kv",
        "compressed-kv": "test_pooled.py::test_deepseek_v4_with_mtp_on_two_ranks",
        "pooled-indexer": "test_pooled.py::test_glm_flash_with_images_and_prefill_graphs_on_two_ranks",
    },
}
# Engines have been embedded as Dynamo does it, but not by Dynamo.
NOT_RUN = {"vllm": set(), "sglang": {"dynamo"}}
