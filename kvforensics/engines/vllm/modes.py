"""vLLM's rows in the table of modes. Settings have the names of its config fields.

The adapter and `doctor` add `connectors` and `speculative_method`. Only `doctor` gives traits, `backends`,
`other_front_end`, `other_hardware`, `shuffled_cache` and `lossy_store`: the adapter learns the same from classes and
requests.
"""

from kvforensics.engines.modes import Mode, Setup, Support, Trait
from kvforensics.engines.vllm import allow_list

RELEASES = ("0.29.0", "0.35.0", "0.36.0")  # the tested ones, oldest first

_OFFLOADING_CONNECTORS = ("OffloadingConnector", "SimpleCPUOffloadConnector")
_NIXL_CONNECTORS = ("NixlConnector", "NixlPushConnector")
_MADE_UP_KV = ("DecodeBenchConnector", "PrefillBenchConnector")
_NOT_STORES = (
    "MultiConnector",
    *_MADE_UP_KV,
    "HiSparseConnector",
    *_NIXL_CONNECTORS,
    *_OFFLOADING_CONNECTORS,
)
_LOAD_WITHIN_A_STEP = ("ExampleConnector", "LMCacheConnectorV1")
_HYBRID_TRAITS = (Trait.WINDOW, Trait.CHUNKED_LOCAL, Trait.RECURRENT, Trait.POOLED, Trait.POOLED_INDEXER)
CONTEXT_PARALLEL_HYBRID = "context parallelism and a window, recurrent state or pooled tokens"
UNREAD_MICROBATCHES = "dual-batch overlap whose microbatches are not read"


def is_context_parallel(setup: Setup) -> bool:
    return setup.parallel("decode_context_parallel_size", "prefill_context_parallel_size")


def uses_nixl(setup: Setup) -> bool:
    return any(name in _NIXL_CONNECTORS for name in setup.values("connectors"))


def stores(setup: Setup) -> list[str]:
    """The connectors whose loads are known only by their fingerprints."""
    return [name for name in setup.values("connectors") if name not in _NOT_STORES]


def _unread_backends(setup: Setup) -> list[str]:
    return [name for name in setup.values("backends") if name not in allow_list.BACKENDS.values()]


def _unread_cache_dtype(setup: Setup) -> list[str]:
    dtype = setup.value("kv_cache_dtype") or "auto"
    may_be_triton = set(setup.values("backends")) <= {"TRITON_ATTN", *allow_list.STATE_BACKENDS.values()}
    is_read = dtype in allow_list.CACHE_DTYPES or (may_be_triton and dtype in allow_list.TRITON_CACHE_DTYPES)
    return [] if is_read else [dtype]


MODES = (
    # Scheduling and inputs
    Mode(
        "prefix caching, salts, chunked prefill, preemption, aborts, several samples, beams and async scheduling",
        Support.VERIFIED,
        run="run in-process, with a separate engine core, and with worker processes",
        tests=("test_features.py::test_mixed_traffic_is_clean",),
    ),
    Mode(
        "padded batches, the worker's warm-up, blocks that the kernel splits, sleep and wake",
        Support.VERIFIED,
        run="with stand-ins. CUDA graphs have not run",
        tests=("test_features.py::test_the_real_triton_kernels_sleep_and_a_weight_update",),
    ),
    Mode(
        "LoRA",
        Support.VERIFIED,
        lambda setup: setup.on("enable_lora"),
        run="run",
        tests=("test_faults.py::test_an_adapter_is_its_weights_under_any_name_or_id",),
    ),
    Mode(
        "images, audio, video and embeddings",
        Support.VERIFIED,
        lambda setup: setup.has(Trait.MEDIA) or setup.on("enable_prompt_embeds"),
        run="run; video shares the hooks and has not run",
        tests=("test_media.py::test_a_reused_uuid_is_found_with_the_default_caches_and_honest_use_is_clean",),
    ),
    Mode(
        "images, audio or video from another front end or an encoder connector",
        Support.NEVER_CLEAN,
        lambda setup: setup.has(Trait.MEDIA) and setup.on("other_front_end", "ec_transfer_config"),
        why="an item's digest is taken in vLLM's Python front end, so nothing is known of a request that has one",
    ),
    # Parallelism
    Mode(
        "tensor, pipeline or data parallelism",
        Support.VERIFIED,
        lambda setup: setup.parallel("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"),
        run="run with 2 ranks each, an idle replica's dummy runs, and Ray on one host; `--nnodes` has not run",
        tests=(
            "test_faults.py::test_a_cache_entry_that_outlives_its_block_is_one_finding_on_two_ranks",
            "test_serving.py::test_data_parallel_replicas_and_their_dummy_runs",
        ),
    ),
    Mode(
        "decode context parallelism",
        Support.VERIFIED,
        lambda setup: setup.parallel("decode_context_parallel_size"),
        run="run on 2 ranks with latent attention, with stand-ins for the kernels",
        tests=("test_context_parallel.py::test_each_rank_answers_for_the_positions_that_it_stores",),
    ),
    Mode(
        "prefill context parallelism",
        Support.VERIFIED,
        lambda setup: setup.parallel("prefill_context_parallel_size"),
        run="run on 2 ranks with latent attention, with stand-ins for the kernels",
        tests=("test_context_parallel.py::test_each_rank_answers_for_the_pieces_of_a_batch_that_it_computes",),
    ),
    Mode(
        "context parallelism before 0.35.0",
        Support.NOT_RECORDED,
        lambda setup: is_context_parallel(setup) and setup.older_than("0.35.0"),
        why="those releases do not say which cache groups are sharded",
    ),
    Mode(
        "context parallelism and a KV connector",
        Support.NOT_RECORDED,
        lambda setup: is_context_parallel(setup) and setup.on("connectors"),
        why="which rank's KV a copy brings is not followed",
    ),
    Mode(
        CONTEXT_PARALLEL_HYBRID,
        Support.NOT_RECORDED,
        lambda setup: is_context_parallel(setup) and any(map(setup.has, _HYBRID_TRAITS)),
        why="only a cache with a slot for each token has been checked",
    ),
    Mode(
        "prefill context parallelism with decode context parallelism or drafts",
        Support.NOT_RECORDED,
        lambda setup: (
            setup.parallel("prefill_context_parallel_size")
            and (setup.parallel("decode_context_parallel_size") or setup.on("speculative_method"))
        ),
        why="the ranks then gather their writes in another order",
    ),
    Mode(
        "dual-batch overlap",
        Support.VERIFIED,
        lambda setup: setup.on("enable_dbo") or setup.parallel("ubatch_size"),
        run="run on one replica; a stand-in runs the microbatches in turn, without threads and streams",
        tests=("test_microbatches.py::test_a_microbatch_reads_only_what_it_or_an_earlier_one_wrote",),
    ),
    Mode(
        UNREAD_MICROBATCHES,
        Support.NEVER_CLEAN,
        lambda setup: (setup.on("enable_dbo") or setup.parallel("ubatch_size")) and setup.older_than("0.35.0"),
        why="before 0.35.0, or with a model state of its own, the order of a step's reads and writes is not known",
    ),
    Mode(
        "elastic expert parallelism",
        Support.NOT_RECORDED,
        lambda setup: setup.on("enable_elastic_ep"),
        why="ranks come and go",
    ),
    # Caches
    Mode(
        "a sliding window",
        Support.VERIFIED,
        lambda setup: setup.has(Trait.WINDOW),
        run="run",
        tests=("test_faults.py::test_a_stale_entry_in_a_window_counts_only_while_it_is_in_reach",),
    ),
    Mode(
        "latent attention",
        Support.VERIFIED,
        lambda setup: setup.has(Trait.LATENT),
        run="with stand-ins for the kernels",
        tests=("test_features.py::test_mixed_traffic_is_clean",),
    ),
    Mode(
        "sparse attention with an indexer",
        Support.VERIFIED,
        lambda setup: setup.has(Trait.SPARSE),
        run="run on `FLASHMLA_SPARSE` in `fp8_ds_mla` with MTP, with vLLM's generic model class and stand-ins for the "
        "kernels. A slot is its latents, index keys and scales, as bytes, so NaNs are not looked for",
        tests=(
            "test_sparse.py::test_sparse_attention_in_fp8_with_mtp",
            "test_features.py::test_fingerprints_follow_each_slot_in_every_layout_and_type",
        ),
    ),
    Mode(
        "a cache that pools tokens, as DeepSeek V4's",
        Support.VERIFIED,
        lambda setup: setup.has(Trait.POOLED),
        run="run on the FlashMLA backend in `fp8_ds_mla`, with DSpark drafts and vLLM's own compression kernels, and "
        "stand-ins for attention, the experts and two store kernels. FlashInfer's backend has not run",
        tests=("test_pooled_kv.py::test_deepseek_v4_with_dspark_drafts",),
    ),
    Mode(
        "an indexer that pools tokens, as GLM-5.3-Flash's",
        Support.VERIFIED,
        lambda setup: setup.has(Trait.POOLED_INDEXER),
        run="run with MTP drafts and vLLM's own pooling kernels, and stand-ins for attention and KDA",
        tests=("test_pooled_kv.py::test_glm_5_flash_with_mtp_drafts",),
    ),
    Mode(
        "pooled tokens before 0.35.0",
        Support.NOT_RECORDED,
        lambda setup: (setup.has(Trait.POOLED) or setup.has(Trait.POOLED_INDEXER)) and setup.older_than("0.35.0"),
        why="their cache specs have not been checked",
    ),
    Mode(
        "pooled tokens on other hardware than NVIDIA's",
        Support.NEVER_CLEAN,
        lambda setup: (setup.has(Trait.POOLED) or setup.has(Trait.POOLED_INDEXER)) and setup.on("other_hardware"),
        why="those backends lay out a page in other ways, so there are no fingerprints",
    ),
    Mode(
        "pooled tokens and a store outside the engine",
        Support.NEVER_CLEAN,
        lambda setup: setup.has(Trait.POOLED) and stores(setup),
        why="most positions have no bytes of their own by which to know a load",
    ),
    Mode(
        "an indexer that pools tokens and a KV connector",
        Support.NOT_RECORDED,
        lambda setup: setup.has(Trait.POOLED_INDEXER) and setup.on("connectors"),
        why="the ring of keys that are not yet pooled is not followed through a transfer",
    ),
    Mode(
        "a window that is recomputed, or another ring buffer, as DeepSeek V4.1's",
        Support.NOT_RECORDED,
        why="which positions the kernels write and read is not known",
    ),
    Mode(
        "chunked local attention",
        Support.VERIFIED,
        lambda setup: setup.has(Trait.CHUNKED_LOCAL),
        run="run on Llama 4",
        tests=("test_chunked_local.py::test_a_stale_entry_counts_only_within_the_chunk_that_is_read",),
    ),
    Mode(
        "chunked local attention before 0.35.0",
        Support.NOT_RECORDED,
        lambda setup: setup.has(Trait.CHUNKED_LOCAL) and setup.older_than("0.35.0"),
        why="its cache spec has not been checked",
    ),
    Mode(
        "recurrent state",
        Support.VERIFIED,
        lambda setup: setup.has(Trait.RECURRENT),
        run="with stand-ins, on short convolutions and gated delta nets, with copies between blocks and checkpoints; "
        "Mamba and KDA share the hooks and have not run",
        tests=("test_faults.py::test_a_stale_entry_and_a_dummy_run_reach_a_recurrent_state",),
    ),
    Mode(
        "recurrent state and speculative decoding",
        Support.VERIFIED,
        lambda setup: setup.has(Trait.RECURRENT) and setup.on("speculative_method"),
        run="with a stand-in for the recurrence: Qwen3.5 with MTP and images, also beside a window and "
        "`OffloadingConnector`, and Nemotron-H with n-grams",
        tests=(
            "test_drafts.py::test_qwen_3_5_with_mtp_and_images",
            "test_drafts.py::test_states_for_three_drafts_beside_a_window_and_host_memory",
            "test_drafts.py::test_mamba_2_with_ngram_drafts",
        ),
    ),
    Mode(
        "recurrent state and speculative decoding, on this release or recurrent backend",
        Support.NOT_RECORDED,
        lambda setup: (
            setup.has(Trait.RECURRENT)
            and setup.on("speculative_method")
            and (setup.older_than("0.35.0") or setup.has(Trait.OTHER_STATE))
        ),
        why="drafts' states are followed only from 0.35.0 on, and only on `GDN_ATTN` and `MAMBA2_ATTN`",
    ),
    Mode(
        "recurrent state, speculative decoding and pipeline parallelism",
        Support.NOT_RECORDED,
        lambda setup: (
            setup.has(Trait.RECURRENT) and setup.on("speculative_method") and setup.parallel("pipeline_parallel_size")
        ),
        why="an earlier stage saves the accepted states only after it has run other batches",
    ),
    Mode(
        "recurrent state kept for every block",
        Support.NOT_RECORDED,
        lambda setup: setup.value("mamba_cache_mode") == "all",
        why="the kernel writes states that the metadata does not name",
    ),
    Mode(
        "recurrent state that is written lazily",
        Support.NOT_RECORDED,
        lambda setup: setup.on("use_replayssm"),
        why="a slot lags behind the tokens that it stands for",
    ),
    Mode(
        "no attention layer that has a cache",
        Support.NOT_RECORDED,
        lambda setup: setup.has(Trait.NO_ATTENTION),
        why="a step is recorded from an attention layer's table",
    ),
    Mode(
        "sparse attention from host memory",
        Support.NOT_RECORDED,
        lambda setup: setup.on("hisparse_config"),
        why="the kernel reads a buffer that is filled within the step",
    ),
    Mode(
        "a diffusion model",
        Support.NOT_RECORDED,
        lambda setup: setup.has(Trait.DIFFUSION),
        why="KV depends on later tokens",
    ),
    Mode(
        "a prefix that attends in both directions",
        Support.NOT_RECORDED,
        lambda setup: setup.has(Trait.PREFIX_LM),
        why="KV depends on later tokens",
    ),
    Mode(
        "an encoder-decoder model",
        Support.NOT_RECORDED,
        lambda setup: setup.has(Trait.ENCODER_DECODER),
        why="cross attention's KV stands for no position of the decoder",
    ),
    Mode(
        "another model runner, cache spec or recurrent backend",
        Support.NOT_RECORDED,
        why="only the listed classes have been checked. The gap names the class",
        run="run with stand-in classes",
        tests=("test_allow_list.py::test_a_class_counts_by_its_module_and_name",),
    ),
    # Drafts
    Mode(
        "speculative decoding",
        Support.VERIFIED,
        lambda setup: setup.on("speculative_method"),
        run="run with a draft model, n-grams, MTP, DSpark, and Gemma 4's assistant, which reads the target's KV; EAGLE "
        "and others share the hooks and have not run",
        tests=(
            "test_features.py::test_mixed_traffic_is_clean",
            "test_drafts.py::test_gemma_4_with_an_assistant_that_reads_its_kv",
        ),
    ),
    # Backends and cache types
    Mode(
        "`TRITON_ATTN`, FlashAttention, FlashInfer, FlexAttention and the MLA backends",
        Support.VERIFIED,
        run="`TRITON_ATTN` has run, once with its own kernels in Triton's interpreter; the others have not",
        tests=("test_features.py::test_the_real_triton_kernels_sleep_and_a_weight_update",),
    ),
    Mode(
        "every cache layout, in 16 bits or fp8; `int8_per_token_head` and `fp8_per_token_head` on `TRITON_ATTN`",
        Support.VERIFIED,
        run="five layouts have run, and fp8 with stand-ins. Fingerprints are tested on the real views of all six, and "
        "of `int8_per_token_head`",
        tests=("test_features.py::test_fingerprints_follow_each_slot_in_every_layout_and_type",),
    ),
    Mode(
        "`ROCM_ATTN`, `ROCM_AITER_FA`, `ROCM_AITER_UNIFIED_ATTN` and `ROCM_AITER_MLA`",
        Support.VERIFIED,
        run="run with their own metadata builders and page layouts, and stand-ins for the kernels",
        tests=("test_rocm.py::test_a_stale_row_is_found_and_the_rest_is_verified",),
    ),
    Mode(
        "a cache that ROCm's kernels shuffle",
        Support.NEVER_CLEAN,
        lambda setup: setup.on("shuffled_cache") or (setup.has(Trait.SPARSE) and setup.on("other_hardware")),
        why="a page is in tiles of several tokens, so there are no fingerprints. That is so for a sparse model's "
        "indexer, with `VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT`, and on `ROCM_ATTN` with fused QK norm, RoPE and writes",
        run="tested on the real views of `ROCM_AITER_FA`",
        tests=("test_features.py::test_fingerprints_follow_each_slot_in_every_layout_and_type",),
    ),
    Mode(
        "another attention backend",
        Support.NEVER_CLEAN,
        _unread_backends,
        why="what its kernel reads is not known, so there are no fingerprints",
        run="run with a backend that shuffles its pages",
        tests=("test_features.py::test_an_unknown_backend_is_a_gap_in_which_leaks_are_still_found",),
    ),
    Mode(
        "another cache type",
        Support.NEVER_CLEAN,
        _unread_cache_dtype,
        why="which bytes are a token's is not known, so there are no fingerprints",
        run="tested on the real views of `nvfp4`",
        tests=("test_features.py::test_fingerprints_follow_each_slot_in_every_layout_and_type",),
    ),
    # Transfers and stores
    Mode(
        "a transfer over NIXL",
        Support.VERIFIED,
        uses_nixl,
        run="run on the real NIXL: pulled and pushed, from 1 to 2 ranks and back with a window, and latents between "
        "replicas",
        tests=(
            "test_connectors.py::test_prefill_and_decode_over_nixl",
            "test_nixl.py::test_heads_that_are_split_and_gathered_with_a_sliding_window",
            "test_nixl.py::test_latents_between_data_parallel_replicas",
        ),
    ),
    Mode(
        "a transfer between different pipeline-parallel sizes",
        Support.NEVER_CLEAN,
        why="a received slot is not joined to the stages that sent it",
    ),
    Mode(
        "a transfer of recurrent state",
        Support.VERIFIED,
        lambda setup: uses_nixl(setup) and setup.has(Trait.RECURRENT),
        run="pushed, with a stand-in for the delta rule. What was sent and requested is checked, but not its bytes",
        tests=("test_nixl.py::test_a_push_of_recurrent_state",),
    ),
    Mode(
        "offloading to host memory",
        Support.VERIFIED,
        lambda setup: any(name in _OFFLOADING_CONNECTORS for name in setup.values("connectors")),
        run="both connectors, with stand-ins for streams and the copy",
        tests=("test_connectors.py::test_a_load_from_host_memory_with_two_blocks_swapped",),
    ),
    Mode(
        "a store outside the engine",
        Support.VERIFIED,
        stores,
        run="any connector, also under `MultiConnector`, by fingerprints. Run with Mooncake's store over TCP, and with "
        "LMCache 0.5.6 on 0.29.0: its server, CPU memory and disk. Stand-ins for a copy kernel, streams and events",
        tests=(
            "test_stores.py::test_lmcache_s_disk_is_clean_and_its_key_omits_the_adapter",
            "test_stores.py::test_vllm_44250_two_adapters_share_the_kv_in_lmcache_s_server",
            "test_stores.py::test_nixl_and_mooncake_s_store_under_a_multi_connector",
        ),
    ),
    Mode(
        "a store that compresses, blends or makes up KV",
        Support.NEVER_CLEAN,
        lambda setup: setup.on("lossy_store") or any(name in _MADE_UP_KV for name in setup.values("connectors")),
        why="what it loads equals nothing that was saved",
        run="run with `DecodeBenchConnector`",
        tests=("test_connectors.py::test_what_an_unknown_connector_loads_is_unverified_and_never_accused",),
    ),
    Mode(
        "recurrent state that a store loads within a step",
        Support.NEVER_CLEAN,
        lambda setup: setup.has(Trait.RECURRENT) and [name for name in stores(setup) if name in _LOAD_WITHIN_A_STEP],
        why="the step changes it before it can be fingerprinted",
    ),
)
