"""SGLang's rows in the table of modes. Settings have the names of its `ServerArgs`, as it has resolved them."""

from kvforensics.engines.modes import Mode, Setup, Support, Trait

RELEASES = ("0.5.19", "0.5.22", "1.0.1")  # the tested ones, oldest first

_READ_BACKENDS = (
    *("fa3", "fa4", "flashinfer", "triton", "trtllm_mha"),
    *("flashmla", "trtllm_mla", "cutedsl_mla", "cutlass_mla", "dsa", "nsa", "dsv4"),
    *("torch_native", "intel_amx"),
)
_ALGORITHMS = ("EAGLE", "EAGLE3", "NEXTN", "STANDALONE", "NGRAM")


def backends(setup: Setup) -> list[str]:
    """The one for prefill and the one for decode, where they are known."""
    names = (
        setup.value(f"{phase}_attention_backend") or setup.value("attention_backend") for phase in ("prefill", "decode")
    )
    return [name for name in names if name]


def _algorithm(setup: Setup) -> str:
    return setup.value("speculative_algorithm").upper()


def is_disaggregated(setup: Setup) -> bool:
    return setup.value("disaggregation_mode") in ("prefill", "decode")


def _pools_tokens(setup: Setup) -> bool:
    return setup.has(Trait.POOLED) or setup.has(Trait.POOLED_INDEXER)


def _has_decode_tier(setup: Setup) -> bool:
    is_decode = setup.value("disaggregation_mode") == "decode"
    return is_decode and setup.on("enable_hierarchical_cache", "disaggregation_decode_enable_offload_kvcache")


def _has_external_cache(setup: Setup) -> bool:
    is_named = setup.value("radix_cache_backend") == "flexkv"
    return is_named or setup.on("enable_lmcache", "enable_flexkv", "enable_unified_cache_external_linker")


def has_store(setup: Setup) -> bool:
    return _has_external_cache(setup) or setup.on("hicache_storage_backend")


def _has_several_pools(setup: Setup) -> bool:
    return setup.has(Trait.WINDOW) or setup.has(Trait.RECURRENT) or _pools_tokens(setup)


def _switch(name: str, why: str, *settings: str) -> Mode:
    """A mode that is not recorded, and that any of these settings turns on."""
    return Mode(name, Support.NOT_RECORDED, lambda setup: setup.on(*settings), why)


MODES = (
    # Scheduling and inputs
    Mode(
        "the radix cache, salts, chunked and mixed prefill, retraction, aborts, overlap and streaming sessions",
        Support.VERIFIED,
        run="run, with pages of 1, 4 and 16; pages of 64 with stand-ins",
        tests=("test_serving.py::test_two_hundred_mixed_requests_are_clean_and_unchanged",),
    ),
    Mode(
        "weight updates and sleep",
        Support.VERIFIED,
        run="run, with updates from disk; the other sources share that hook. On a CPU, sleep unmaps no memory",
        tests=("test_features.py::test_weight_updates_and_sleep",),
    ),
    Mode(
        "LoRA",
        Support.VERIFIED,
        lambda setup: setup.on("enable_lora", "lora_paths"),
        run="with stand-ins, also across a transfer",
        tests=("test_features.py::test_a_hit_that_ignores_the_adapter",),
    ),
    Mode(
        "`input_embeds` and embedding overrides",
        Support.VERIFIED,
        run="run; overrides on a GPU have not",
        tests=("test_features.py::test_a_score_from_the_kv_of_another_requests_embeddings",),
    ),
    Mode(
        "images, audio and video",
        Support.VERIFIED,
        lambda setup: setup.has(Trait.MEDIA),
        run="run, with images on Qwen3-VL, and on Gemma 4 with stand-ins; audio and video have not run",
        tests=("test_images.py::test_an_image_under_the_hash_of_another",),
    ),
    Mode(
        "images that another server encodes, or that a client's hash stands for",
        Support.NEVER_CLEAN,
        lambda setup: setup.has(Trait.MEDIA) and setup.on("language_only", "trust_mm_content_hashes"),
        why="a request is unverified if the front end has not read its images",
        run="run, with `--trust-mm-content-hashes`",
        tests=("test_images.py::test_an_image_that_the_engine_never_read_is_unverified",),
    ),
    Mode(
        "beam search",
        Support.NEVER_CLEAN,
        why="a step has several sequences for one request",
        run="run",
        tests=("test_features.py::test_embeddings_are_a_context_and_beams_are_unverified",),
    ),
    _switch("multi-item scoring", "an item does not attend to the items before it", "enable_mis"),
    _switch("prefill and decode on shared streams", "two steps run at once", "enable_pdmux"),
    # Parallelism
    Mode(
        "tensor parallelism, or data parallelism by replicas",
        Support.VERIFIED,
        lambda setup: setup.parallel("tp_size", "dp_size"),
        run="run, with 2 ranks on one host",
        tests=("test_features.py::test_a_fault_on_two_ranks_is_one_finding",),
    ),
    Mode(
        "data-parallel attention",
        Support.VERIFIED,
        lambda setup: setup.on("enable_dp_attention") or setup.parallel("attn_dp_size"),
        run="with stand-ins, with decode steps that run as prefills and the padding of idle ranks",
        tests=("test_modes.py::test_data_parallel_attention_with_converted_and_idle_steps",),
    ),
    Mode(
        "pipeline parallelism",
        Support.VERIFIED,
        lambda setup: setup.parallel("pp_size"),
        run="with stand-ins: two stages of two ranks with a capture for each node, and two stages with the radix cache",
        tests=(
            "test_parallel.py::test_a_fault_on_all_stages_of_two_nodes_is_one_finding",
            "test_parallel.py::test_a_fault_on_one_stage_with_the_radix_cache",
        ),
    ),
    Mode(
        "pipeline parallelism with drafts",
        Support.NOT_RECORDED,
        lambda setup: setup.parallel("pp_size") and setup.on("speculative_algorithm"),
        why="only the last stage sees which drafts are accepted",
    ),
    Mode(
        "pipeline or context parallelism on a prefill or decode server",
        Support.NOT_RECORDED,
        lambda setup: setup.parallel("pp_size", "attn_cp_size", "dcp_size") and is_disaggregated(setup),
        why="a rank sends or receives only some of a request's layers or pages",
    ),
    Mode(
        "prefill context parallelism",
        Support.VERIFIED,
        lambda setup: setup.parallel("attn_cp_size"),
        run="with stand-ins: `interleave` on `dsa`, also in breakable graphs, and `zigzag` on `fa3`",
        tests=(
            "test_parallel.py::test_interleaved_prefill_where_a_rank_has_no_row_for_a_request",
            "test_parallel.py::test_a_fault_in_one_ranks_table_of_a_zigzag_prefill",
        ),
    ),
    Mode(
        "prefill context parallelism on `flashinfer` or `trtllm_mha`",
        Support.NEVER_CLEAN,
        lambda setup: (
            setup.parallel("attn_cp_size") and not {"flashinfer", "trtllm_mha"}.isdisjoint(backends(setup)[:1])
        ),
        why="each half of a rank's queries has a table that is not read",
    ),
    Mode(
        "context parallelism with recurrent state or pooled tokens",
        Support.NOT_RECORDED,
        lambda setup: (
            setup.parallel("attn_cp_size", "dcp_size")
            and any(map(setup.has, (Trait.RECURRENT, Trait.POOLED, Trait.POOLED_INDEXER)))
        ),
        why="which rank holds what has not been checked",
    ),
    Mode(
        "pipeline or context parallelism before 1.0.1",
        Support.NOT_RECORDED,
        lambda setup: setup.parallel("pp_size", "attn_cp_size", "dcp_size") and setup.older_than("1.0.1"),
        why="how those releases split a step has not been checked",
    ),
    Mode(
        "decode context parallelism",
        Support.VERIFIED,
        lambda setup: setup.parallel("dcp_size"),
        run="with stand-ins, on a latent cache with `fa3`",
        tests=("test_parallel.py::test_a_fault_in_one_ranks_share_of_the_positions",),
    ),
    Mode(
        "decode context parallelism with mixed steps",
        Support.NEVER_CLEAN,
        lambda setup: setup.parallel("dcp_size") and setup.on("enable_mixed_chunk"),
        why="a mixed step's table of a rank's own positions is not read",
    ),
    Mode(
        "decode context parallelism on another backend than `fa3`, or with a window, drafts or the host tier",
        Support.NOT_RECORDED,
        lambda setup: (
            setup.parallel("dcp_size")
            and (
                any(name != "fa3" for name in backends(setup))
                or setup.has(Trait.WINDOW)
                or setup.on("speculative_algorithm", "enable_hierarchical_cache")
            )
        ),
        why="which rank holds what has not been checked",
    ),
    _switch(
        "a sharded cache",
        "a rank reads KV that another holds",
        "enable_kv_cache_sharding",
        "enable_dsa_cache_layer_split",
        "cp_kv_layout",
    ),
    _switch(
        "context and tensor parallelism on the same ranks",
        "the model lays out each step by itself",
        "enable_cp_tp_group_sharing",
    ),
    # Caches
    Mode(
        "a sliding window",
        Support.VERIFIED,
        lambda setup: setup.has(Trait.WINDOW),
        run="with stand-ins, also with drafts, the host tier and transfers",
        tests=("test_features.py::test_a_stale_entry_in_the_sliding_window",),
    ),
    Mode(
        "latent attention",
        Support.VERIFIED,
        lambda setup: setup.has(Trait.LATENT),
        run="with stand-ins",
        tests=("test_features.py::test_a_fault_in_a_gpu_backends_own_copy_of_the_table",),
    ),
    Mode(
        "sparse attention with an indexer",
        Support.VERIFIED,
        lambda setup: setup.has(Trait.SPARSE),
        run="with stand-ins, in fp8",
        tests=("test_features.py::test_a_fault_in_a_gpu_backends_own_copy_of_the_table",),
    ),
    Mode(
        "a standard cache in fp8",
        Support.VERIFIED,
        run="fingerprints tested on the real cache class only",
        tests=("test_serving.py::test_fingerprints_cover_fp8_latent_and_indexer_caches_slot_by_slot",),
    ),
    Mode(
        "a cache that pools tokens",
        Support.VERIFIED,
        lambda setup: setup.has(Trait.POOLED),
        run="with stand-ins, on DeepSeek V4 and the `dsv4` backend: both ratios, the indexer, the compressors' state "
        "and the window, with MTP on 2 ranks. The compressor's CUDA planner is a stand-in too",
        tests=("test_pooled.py::test_deepseek_v4_with_mtp_on_two_ranks",),
    ),
    Mode(
        "an indexer that pools its keys",
        Support.VERIFIED,
        lambda setup: setup.has(Trait.POOLED_INDEXER),
        run="with stand-ins, on GLM-5.3-Flash in fp8: with images and prefill graphs on 2 ranks, and with MTP",
        tests=(
            "test_pooled.py::test_glm_flash_with_images_and_prefill_graphs_on_two_ranks",
            "test_pooled.py::test_glm_flash_with_mtp",
        ),
    ),
    Mode(
        "pooled tokens before 1.0.1",
        Support.NOT_RECORDED,
        lambda setup: _pools_tokens(setup) and setup.older_than("1.0.1"),
        why="the kernels' plans have not been checked there",
    ),
    Mode(
        "pooled tokens and a transfer or the host tier",
        Support.NOT_RECORDED,
        lambda setup: _pools_tokens(setup) and (is_disaggregated(setup) or setup.on("enable_hierarchical_cache")),
        why="copies of the compressors' state are not followed",
    ),
    Mode(
        "pooled tokens and pipeline or context parallelism",
        Support.NOT_RECORDED,
        lambda setup: _pools_tokens(setup) and setup.parallel("pp_size", "attn_cp_size", "dcp_size"),
        why="a rank has only a part of the kernels' plans",
    ),
    Mode(
        "compressed KV in another layout",
        Support.NOT_RECORDED,
        lambda setup: (
            setup.on("other_compressed_layout")
            or (setup.has(Trait.POOLED) and setup.value("dsv4_attn_backend") in ("trtllm", "flashmla_mega"))
        ),
        why="DeepSeek V4.1's ratios, online compression, unified KV and TRT-LLM's pages are not modelled",
    ),
    Mode(
        "compressed KV under prefill graphs",
        Support.NEVER_CLEAN,
        lambda setup: setup.has(Trait.POOLED) and setup.value("cuda_graph_backend_prefill") not in ("", "disabled"),
        why="a replay reuses its metadata, which cannot be told from stale metadata",
    ),
    _switch(
        "an indexer that packs its keys",
        "which bytes are a token's is not known",
        "use_fp4_indexer",
        "enable_deepseek_v4_fp4_indexer",
    ),
    _switch("a cache laid out head by head", "a token's bytes are not in one row", "use_hnd"),
    _switch("a cache laid out page by page", "its layers are not tensors of their own", "enable_page_major_kv_layout"),
    _switch("no KV cache", "nothing is kept to be read", "prefill_only_disable_kv_cache"),
    Mode(
        "a cache in `mxfp8`",
        Support.NOT_RECORDED,
        lambda setup: setup.value("kv_cache_dtype") == "mxfp8",
        why="its scales are kept apart",
    ),
    Mode(
        "chunked local attention",
        Support.VERIFIED,
        lambda setup: setup.has(Trait.CHUNKED_LOCAL),
        run="with stand-ins, on `fa3`",
        tests=("test_parallel.py::test_a_fault_in_the_tables_of_chunked_local_attention",),
    ),
    Mode(
        "chunked local attention outside FlashAttention, without a pool of its own, with drafts, or on 0.5.19",
        Support.NEVER_CLEAN,
        lambda setup: (
            setup.has(Trait.CHUNKED_LOCAL)
            and (
                not {"fa3", "fa4"}.issuperset(backends(setup))
                or setup.on("disable_hybrid_swa_memory", "speculative_algorithm")
                or setup.older_than("0.5.22")
            )
        ),
        why="the kernel's table for each chunk is not read",
    ),
    Mode(
        "recurrent state",
        Support.VERIFIED,
        lambda setup: setup.has(Trait.RECURRENT),
        run="with stand-ins, on gated delta nets, with checkpoints in the prefix cache and transfers; Mamba, KDA and "
        "short convolutions share the hooks and have not run",
        tests=("test_features.py::test_a_recurrent_state_that_is_not_cleared",),
    ),
    Mode(
        "recurrent state beside a sliding window",
        Support.VERIFIED,
        lambda setup: setup.has(Trait.RECURRENT, Trait.WINDOW),
        run="with stand-ins, on ZAYA1's short convolutions",
        tests=("test_drafters.py::test_stale_slots_of_a_recurrent_state_and_of_the_window_beside_it",),
    ),
    Mode(
        "checkpoints of recurrent state beside a sliding window",
        Support.NOT_RECORDED,
        lambda setup: (
            setup.has(Trait.RECURRENT, Trait.WINDOW) and setup.value("mamba_radix_cache_strategy") != "no_buffer"
        ),
        why="Inkling saves them at other lengths than the rest. `--mamba-radix-cache-strategy no_buffer` saves none",
    ),
    Mode(
        "recurrent state and storage behind the host tier",
        Support.NOT_RECORDED,
        lambda setup: setup.has(Trait.RECURRENT) and setup.on("hicache_storage_backend"),
        why="states that come from storage are not followed",
    ),
    Mode(
        "recurrent state with drafts, a sliding window or the host tier, before 1.0.1",
        Support.NOT_RECORDED,
        lambda setup: (
            setup.older_than("1.0.1")
            and setup.has(Trait.RECURRENT)
            and (setup.has(Trait.WINDOW) or setup.on("speculative_algorithm", "enable_hierarchical_cache"))
        ),
        why="it has not been run on those releases",
    ),
    Mode(
        "recurrent state and speculative decoding",
        Support.VERIFIED,
        lambda setup: setup.has(Trait.RECURRENT) and setup.on("speculative_algorithm"),
        run="with stand-ins, on Qwen3.5 with its MTP head, in chains and trees, with checkpoints in the prefix cache",
        tests=("test_drafters.py::test_the_state_after_a_rejected_draft_is_committed",),
    ),
    Mode(
        "recurrent state that is committed in a CUDA graph",
        Support.NOT_RECORDED,
        lambda setup: setup.has(Trait.RECURRENT) and setup.on("post_verify_graphs"),
        why="with `SGLANG_ENABLE_EAGLE_POST_VERIFY_CUDA_GRAPH`, the commit's slots are not seen",
    ),
    Mode(
        "recurrent state that stays in the verify step's scratch memory",
        Support.NOT_RECORDED,
        lambda setup: setup.on("fused_accept_state"),
        why="KDA with FlashInfer's verify kernel and no radix cache never commits it to its slot",
    ),
    Mode(
        "recurrent state and the host tier",
        Support.VERIFIED,
        lambda setup: setup.has(Trait.RECURRENT) and setup.on("enable_hierarchical_cache"),
        run="with stand-ins",
        tests=("test_drafters.py::test_states_from_a_wrong_branch_and_from_a_wrong_host_slot",),
    ),
    _switch(
        "quantised checkpoints of recurrent state", "a checkpoint is no exact copy", "enable_int8_mamba_checkpoint"
    ),
    _switch(
        "recurrent state that is written lazily",
        "a slot lags behind the tokens that it stands for",
        "enable_linear_replayssm",
        "enable_linear_replayssm_spec",
    ),
    _switch("unified memory", "pools share pages, which move", "enable_unified_memory"),
    _switch(
        "sparse attention from host memory",
        "the kernel reads a buffer that is filled within the step",
        "enable_hisparse",
    ),
    Mode(
        "a diffusion model",
        Support.NOT_RECORDED,
        lambda setup: setup.on("dllm_algorithm") or setup.has(Trait.DIFFUSION),
        why="KV depends on later tokens",
    ),
    Mode(
        "an encoder-decoder model",
        Support.NOT_RECORDED,
        lambda setup: setup.has(Trait.ENCODER_DECODER),
        why="cross attention's KV stands for no position of the decoder",
    ),
    Mode(
        "another class of worker, allocator or cache",
        Support.NOT_RECORDED,
        why="only the listed classes have been checked. The gap names the class",
    ),
    # Drafts
    Mode(
        "speculative decoding",
        Support.VERIFIED,
        lambda setup: _algorithm(setup) in _ALGORITHMS,
        run="with stand-ins: `STANDALONE` and `EAGLE` in chains and trees, with MTP layers and on prefill "
        "and decode servers, and `NGRAM`. `EAGLE3` shares the hooks and has not run",
        tests=(
            "test_features.py::test_an_accepted_draft_that_is_not_moved_into_place",
            "test_drafters.py::test_a_sparse_latent_cache_with_its_mtp_layer_and_data_parallel_attention",
        ),
    ),
    Mode(
        "drafts that read the target's KV",
        Support.VERIFIED,
        lambda setup: _algorithm(setup) == "FROZEN_KV_MTP",
        run="with stand-ins, on Gemma 4 with its assistant, whose tables are checked too",
        tests=("test_drafters.py::test_a_stale_entry_in_the_table_of_an_assistant_that_reads_frozen_kv",),
    ),
    Mode(
        "drafts that read the target's KV, before 1.0.1",
        Support.NOT_RECORDED,
        lambda setup: _algorithm(setup) == "FROZEN_KV_MTP" and setup.older_than("1.0.1"),
        why="they have not been run on those releases",
    ),
    Mode(
        "a tree of drafts that read the target's KV",
        Support.NEVER_CLEAN,
        lambda setup: _algorithm(setup) == "FROZEN_KV_MTP" and setup.parallel("speculative_eagle_topk"),
        why="the assistant's table for each branch is not read",
    ),
    Mode(
        "another speculative algorithm",
        Support.NOT_RECORDED,
        lambda setup: [name for name in [_algorithm(setup)] if name not in ("", "FROZEN_KV_MTP", *_ALGORITHMS)],
        why="how it uses the cache has not been checked",
    ),
    _switch("multi-layer EAGLE", "how it uses the cache has not been checked", "enable_multi_layer_eagle"),
    # Backends and graphs
    Mode(
        "the tables of `fa3`, `flashinfer`, `triton`, `trtllm_mha`, `trtllm_mla`, `flashmla` and `dsa`",
        Support.VERIFIED,
        run="with stand-ins; `fa3` also beside another backend for prefill. `fa4`, `cutedsl_mla`, `cutlass_mla` and "
        "`intel_amx` are read in the same way, and have not run",
        tests=("test_features.py::test_a_fault_in_a_gpu_backends_own_copy_of_the_table",),
    ),
    Mode(
        "CUDA graphs for decode and verify steps, and breakable prefill graphs",
        Support.VERIFIED,
        run="the real graph runners, with a stand-in for capture and replay. Attention is not given a prefill graph's "
        "padding, so a fused kernel's write from it shows only in fingerprints. 0.5.19's `tc_piecewise` has not run",
        tests=("test_modes.py::test_a_stray_write_from_the_buffers_of_a_breakable_prefill_graph",),
    ),
    Mode(
        "another attention backend",
        Support.NEVER_CLEAN,
        lambda setup: [name for name in backends(setup) if name not in _READ_BACKENDS],
        why="the scheduler's table is checked in place of the kernel's",
        run="run with an unknown backend",
        tests=("test_features.py::test_with_a_table_that_is_not_read_a_stale_row_is_still_found",),
    ),
    Mode(
        "a sliding window under `torch_native`",
        Support.NEVER_CLEAN,
        lambda setup: setup.has(Trait.WINDOW) and "torch_native" in backends(setup),
        why="the window's table is not read",
    ),
    Mode(
        "a sliding window over a tree of drafts in FlashAttention",
        Support.NEVER_CLEAN,
        lambda setup: (
            setup.has(Trait.WINDOW)
            and setup.parallel("speculative_eagle_topk")
            and not {"fa3", "fa4"}.isdisjoint(backends(setup))
        ),
        why="the window's table is not read",
    ),
    Mode(
        "two-batch overlap",
        Support.NEVER_CLEAN,
        lambda setup: setup.on("enable_two_batch_overlap"),
        why="each half of a batch has a table that is not read",
    ),
    Mode(
        "full prefill graphs",
        Support.NEVER_CLEAN,
        lambda setup: setup.value("cuda_graph_backend_prefill") == "full",
        why="the graph's table is not read",
        run="with a stand-in for the graph",
        tests=("test_features.py::test_with_a_table_that_is_not_read_a_stale_row_is_still_found",),
    ),
    Mode(
        "compiled graphs on a CPU",
        Support.NEVER_CLEAN,
        lambda setup: setup.value("device") == "cpu" and setup.on("enable_torch_compile"),
        why="the graph's table is not read",
    ),
    _switch("a megakernel", "it takes no table from the backend", "enable_nvidia_megakernel", "enable_amd_monokernel"),
    # Transfers and stores
    Mode(
        "a transfer from prefill to decode",
        Support.VERIFIED,
        is_disaggregated,
        run="run over Mooncake and NIXL in host memory, with warm-up, health checks, retraction, unequal tensor "
        "parallelism, the first token's buffer, and engines that are embedded as Dynamo's are. Mori has not run",
        tests=(
            "test_incident.py::test_the_incident",
            "test_transfers.py::test_a_sliding_window_over_nixl",
            "test_transfers.py::test_latents_over_nixl_to_data_parallel_attention_in_embedded_engines",
            "test_transfers.py::test_heads_between_unequal_tensor_parallel_sizes",
        ),
    ),
    _switch("switching between prefill and decode", "a pool has one role", "enable_pd_role_switch"),
    Mode(
        "the host tier",
        Support.VERIFIED,
        lambda setup: setup.on("enable_hierarchical_cache"),
        run="with stand-ins",
        tests=(
            "test_stores.py::test_the_host_tier_on_two_ranks",
            "test_features.py::test_a_load_from_the_wrong_slots_of_the_host_tier",
        ),
    ),
    Mode(
        "the host tier or offloading on a decode server",
        Support.VERIFIED,
        _has_decode_tier,
        run="with stand-ins",
        tests=("test_stores.py::test_the_host_tier_and_offloading_on_a_decode_server",),
    ),
    Mode(
        "the host tier or offloading on a decode server, with another kind of cache or an older release",
        Support.NOT_RECORDED,
        lambda setup: _has_decode_tier(setup) and (_has_several_pools(setup) or setup.older_than("1.0.1")),
        why="only standard, latent and sparse KV are followed there, from 1.0.1 on",
    ),
    Mode(
        "storage behind the host tier",
        Support.VERIFIED,
        lambda setup: setup.on("hicache_storage_backend"),
        run="run with the `file` backend, across a restart, also with `buffer_only`; stand-ins for the copies",
        tests=("test_stores.py::test_files_that_another_server_saved",),
    ),
    Mode(
        "an external cache",
        Support.VERIFIED,
        _has_external_cache,
        run="run with LMCache 0.5.6 in its CPU mode; the linker and FlexKV with stand-ins for their stores",
        tests=(
            "test_stores.py::test_lmcache_loads_the_entry_of_other_tokens",
            "test_stores.py::test_a_linker_whose_loads_are_short_late_wrong_or_fail",
        ),
    ),
    Mode(
        "an external cache with another kind of cache, on a decode server or in an older release",
        Support.NOT_RECORDED,
        lambda setup: (
            _has_external_cache(setup)
            and (
                _has_several_pools(setup) or setup.value("disaggregation_mode") == "decode" or setup.older_than("1.0.1")
            )
        ),
        why="only its loads of standard, latent and sparse KV before a prefill are followed, from 1.0.1 on",
    ),
    Mode(
        "a store with decode context parallelism or a cache that pools tokens",
        Support.NOT_RECORDED,
        lambda setup: has_store(setup) and (setup.parallel("dcp_size") or _pools_tokens(setup)),
        why="a loaded slot is not one position's KV",
    ),
)
