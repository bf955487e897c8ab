"""For each mode that a recipe has, the test under tests/engines/ENGINE that runs it on the real engine.

The mode's row in the table of modes says which stand-ins that test uses.
"""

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
    },
}
# These share their hooks with modes that have run.
NOT_RUN = {"vllm": {"dsa", "mtp", "dbo", "unequal-tp"}, "sglang": {"mtp", "pd-nixl", "unequal-tp", "dynamo"}}
