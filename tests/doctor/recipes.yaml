# Deployments that their engines' projects, llm-d, Dynamo and vLLM's production stack have published.
# `config` is in configs.py, and each of the `modes` in covering_tests.py. A `test` runs several of them together.

llm-d-baseline-qwen3-32b:
  source: llm-d/llm-d 9084370bab guides/optimized-baseline/modelserver/gpu/vllm/base/patch-vllm.yaml
  engine: vllm
  config: qwen3
  modes: [gqa, tp]
  servers:
    - --tensor-parallel-size 2

vllm-gpt-oss-120b:
  source: vllm-project/recipes 8959cf6418 models/openai/gpt-oss-120b.yaml
  engine: vllm
  config: gpt-oss
  modes: [gqa, window, tp]
  servers:
    - --tensor-parallel-size 4

vllm-glm-5.2-mtp:
  source: vllm-project/recipes 8959cf6418 models/zai-org/GLM-5.2.yaml
  engine: vllm
  config: glm-5
  modes: [mla, dsa, fp8-kv, mtp, tp]
  test: test_sparse.py::test_sparse_attention_in_fp8_with_mtp
  servers:
    - >-
      --tensor-parallel-size 8 --kv-cache-dtype fp8 --speculative-config.method mtp
      --speculative-config.num_speculative_tokens 5

vllm-qwen3-vl-235b:
  source: vllm-project/recipes 8959cf6418 models/Qwen/Qwen3-VL-235B-A22B-Instruct.yaml
  engine: vllm
  config: qwen3-vl
  modes: [gqa, images, tp]
  servers:
    - --tensor-parallel-size 8 --mm-encoder-tp-mode data --async-scheduling

production-stack-lora:
  source: vllm-project/production-stack a6c01db05f tutorials/assets/values-09-lora-helm.yaml
  engine: vllm
  config: llama
  modes: [gqa, lora]
  servers:
    - --enable-lora --enable-prefix-caching --max-model-len 4096

llm-d-cpu-offload-qwen3-32b:
  source: llm-d/llm-d 43b729bbff guides/tiered-prefix-cache/modelserver/gpu/vllm/native/cpu/base/patch-vllm.yaml
  engine: vllm
  config: qwen3
  modes: [gqa, host-tier, tp]
  servers:
    - >-
      --tensor-parallel-size 2 --kv-transfer-config '{"kv_connector": "OffloadingConnector", "kv_role": "kv_both",
      "kv_connector_extra_config": {"cpu_bytes_to_use": 107374182400}}'

llm-d-wide-ep-deepseek-r1:
  source: llm-d/llm-d 02cebcc3de guides/wide-ep-lws/modelserver/gpu/vllm/base/decode.yaml
  engine: vllm
  config: deepseek-v3
  modes: [mla, pd-nixl, dp, dbo]
  test: test_nixl.py::test_latents_between_data_parallel_replicas
  servers:
    - >-
      --tensor-parallel-size 1 --data-parallel-size 16 --data-parallel-hybrid-lb --enable-expert-parallel --enable-dbo
      --kv-transfer-config '{"kv_connector": "NixlConnector", "kv_role": "kv_both", "kv_load_failure_policy": "fail"}'
    - >-
      --tensor-parallel-size 1 --data-parallel-size 16 --data-parallel-hybrid-lb --enable-expert-parallel --enable-dbo
      --kv-transfer-config '{"kv_connector": "NixlConnector", "kv_role": "kv_both", "kv_load_failure_policy": "fail"}'

sglang-glm-5.3-mtp:
  source: sgl-project/sglang 03d5035ae3 docs/src/snippets/configs/zai-org/glm-5.3.jsx
  engine: sglang
  config: glm-5
  modes: [mla, dsa, mtp, dp-attention]
  test: test_drafters.py::test_a_sparse_latent_cache_with_its_mtp_layer_and_data_parallel_attention
  servers:
    - >-
      --tp 8 --dp 8 --enable-dp-attention --chunked-prefill-size 32768 --speculative-algorithm EAGLE
      --speculative-num-steps 1 --speculative-eagle-topk 1 --speculative-num-draft-tokens 2

llm-d-sglang-pd-gpt-oss:
  source: llm-d/llm-d 0adbe301bf guides/pd-disaggregation/modelserver/gpu/sglang/base/disaggregatedset.yaml
  engine: sglang
  config: gpt-oss
  modes: [gqa, window, pd-nixl, tp]
  test: test_transfers.py::test_a_sliding_window_over_nixl
  servers:
    - --disaggregation-mode prefill --disaggregation-transfer-backend nixl --tensor-parallel-size 2 --page-size 64
    - --disaggregation-mode decode --disaggregation-transfer-backend nixl --tensor-parallel-size 2 --page-size 64

llm-d-sglang-hicache-qwen3-32b:
  source: llm-d/llm-d 63228b5d59 guides/tiered-prefix-cache/modelserver/gpu/sglang/native/cpu/base/patch-sglang.yaml
  engine: sglang
  config: qwen3
  modes: [gqa, host-tier, tp]
  test: test_stores.py::test_the_host_tier_on_two_ranks
  servers:
    - >-
      --tensor-parallel-size 2 --page-size 64 --enable-hierarchical-cache --hicache-write-policy write_through
      --hicache-io-backend kernel --hicache-size 200

dynamo-sglang-pd-deepseek-r1:
  source: ai-dynamo/dynamo e29d85114c recipes/deepseek-r1/sglang/disagg-8gpu/deploy.yaml
  engine: sglang
  config: deepseek-v3
  modes: [mla, pd-nixl, unequal-tp, dp-attention, dynamo]
  test: test_transfers.py::test_latents_over_nixl_to_data_parallel_attention_in_embedded_engines
  servers:
    - --tp 8 --disaggregation-mode prefill --disaggregation-transfer-backend nixl
    - --tp 8 --dp 8 --enable-dp-attention --disaggregation-mode decode --disaggregation-transfer-backend nixl

llm-d-pd-gpt-oss:
  source: llm-d/llm-d 5e758d8757 guides/pd-disaggregation/modelserver/gpu/vllm/base/disaggregatedset.yaml
  engine: vllm
  config: gpt-oss
  modes: [gqa, window, pd-nixl, unequal-tp]
  test: test_nixl.py::test_heads_that_are_split_and_gathered_with_a_sliding_window
  servers:
    - >-
      --tensor-parallel-size 1 --block-size 128 --no-disable-hybrid-kv-cache-manager --kv-transfer-config
      '{"kv_connector": "NixlConnector", "kv_role": "kv_producer", "kv_buffer_device": "cuda",
      "kv_connector_extra_config": {"backends": ["UCX"]}}'
    - >-
      --tensor-parallel-size 4 --block-size 128 --no-disable-hybrid-kv-cache-manager --kv-transfer-config
      '{"kv_connector": "NixlConnector", "kv_role": "kv_consumer", "kv_buffer_device": "cuda",
      "kv_connector_extra_config": {"backends": ["UCX"]}}'

production-stack-lmcache:
  source: vllm-project/production-stack a6c01db05f tutorials/assets/values-05-cpu-offloading.yaml
  engine: vllm
  config: mistral
  modes: [gqa, lmcache]
  test: test_stores.py::test_loads_from_lmcache_s_cpu_memory_that_are_right_short_late_failed_or_of_the_wrong_entry
  servers:
    - >-
      --max-model-len 32000 --kv-transfer-config '{"kv_connector": "LMCacheConnectorV1", "kv_role": "kv_both"}'

vllm-pd-mooncake-store-minimax-m2.7:
  source: vllm-project/recipes 8959cf6418 kv_store/kv_store_distributed_mooncake.yaml
  engine: vllm
  config: minimax-m2
  modes: [gqa, pd-nixl, multi-connector, mooncake-store]
  test: test_stores.py::test_nixl_and_mooncake_s_store_under_a_multi_connector
  servers:
    - >-
      --kv-transfer-config '{"kv_connector": "MultiConnector", "kv_role": "kv_both", "kv_connector_extra_config":
      {"connectors": [{"kv_connector": "NixlConnector", "kv_role": "kv_producer", "kv_load_failure_policy": "fail"},
      {"kv_connector": "MooncakeStoreConnector", "kv_role": "kv_both", "kv_connector_extra_config": {"load_async": true,
      "lookup_async": true}}]}}'
    - >-
      --kv-transfer-config '{"kv_connector": "MultiConnector", "kv_role": "kv_both", "kv_connector_extra_config":
      {"connectors": [{"kv_connector": "NixlConnector", "kv_role": "kv_consumer", "kv_load_failure_policy": "fail"},
      {"kv_connector": "MooncakeStoreConnector", "kv_role": "kv_both", "kv_connector_extra_config": {"load_async": true,
      "lookup_async": true}}]}}'

sglang-qwen3-vl-235b:
  source: sgl-project/sglang 263f1b8612 docs/src/snippets/autoregressive/qwen3-vl-deployment.jsx
  engine: sglang
  config: qwen3-vl
  modes: [gqa, images, tp]
  test: test_images.py::test_an_image_under_the_hash_of_another
  servers:
    - --tp 8

sglang-gemma-4-31b-mtp:
  source: sgl-project/sglang ea73be5be8 docs/src/snippets/configs/google/gemma4.jsx
  engine: sglang
  config: gemma-4
  modes: [gqa, window, images, frozen-kv-mtp, tp]
  test: test_drafters.py::test_a_stale_entry_in_the_table_of_an_assistant_that_reads_frozen_kv
  servers:
    - >-
      --tp 2 --speculative-draft-model-path gemma-4-assistant --speculative-algorithm NEXTN --speculative-num-steps 5
      --speculative-eagle-topk 1 --speculative-num-draft-tokens 6

sglang-llama-4-maverick:
  source: sgl-project/sglang eda1523e47 docs/cookbook/autoregressive/Meta/Llama4.mdx
  engine: sglang
  config: llama-4
  modes: [gqa, chunked-local, tp]
  test: test_parallel.py::test_a_fault_in_the_tables_of_chunked_local_attention
  servers:
    - --tp 8

vllm-deepseek-v4-flash:
  source: vllm-project/recipes 8959cf6418 models/deepseek-ai/DeepSeek-V4-Flash.yaml
  engine: vllm
  config: deepseek-v4
  modes: [mla, compressed-kv, window, fp8-kv, dspark, tp]
  test: test_pooled_kv.py::test_deepseek_v4_with_dspark_drafts
  servers:
    - >-
      --tensor-parallel-size 8 --kv-cache-dtype fp8 --block-size 256 --attention_config.use_fp4_indexer_cache False
      --speculative-config '{"method": "dspark", "num_speculative_tokens": 7}'

sglang-deepseek-v4-flash:
  source: sgl-project/sglang a1e58e53f4 docs/src/snippets/configs/deepseek-ai/deepseek-v4.jsx
  engine: sglang
  config: deepseek-v4
  modes: [mla, compressed-kv, window, mtp, tp]
  test: test_pooled.py::test_deepseek_v4_with_mtp_on_two_ranks
  servers:
    - >-
      --tp 4 --swa-full-tokens-ratio 0.1 --speculative-algorithm EAGLE --speculative-num-steps 3
      --speculative-eagle-topk 1 --speculative-num-draft-tokens 4

sglang-glm-5.3-flash:
  source: sgl-project/sglang 04f1edf527 docs/src/snippets/configs/zai-org/glm-5.3-flash.jsx
  engine: sglang
  config: glm-5-flash
  modes: [mla, dsa, pooled-indexer, recurrent, images, fp8-kv, tp]
  test: test_pooled.py::test_glm_flash_with_images_and_prefill_graphs_on_two_ranks
  servers:
    - >-
      --tp-size 4 --dsa-prefill-backend trtllm --dsa-decode-backend trtllm --kv-cache-dtype fp8_e4m3
      --cuda-graph-backend-prefill breakable

vllm-qwen3.5-397b-mtp:
  source: vllm-project/recipes 8959cf6418 models/Qwen/Qwen3.5-397B-A17B.yaml
  engine: vllm
  config: qwen3.5
  modes: [gqa, recurrent, mtp, images, tp]
  test: test_drafts.py::test_qwen_3_5_with_mtp_and_images
  servers:
    - >-
      --tensor-parallel-size 8 --speculative-config '{"method": "mtp", "num_speculative_tokens": 1}'

sglang-qwen3.6-35b-mtp:
  source: sgl-project/sglang ec170fd9e5 docs/src/snippets/configs/Qwen/qwen3.6.jsx
  engine: sglang
  config: qwen3.5
  modes: [gqa, recurrent, mtp, images]
  test: test_drafters.py::test_the_state_after_a_rejected_draft_is_committed
  servers:
    - >-
      --mamba-radix-cache-strategy extra_buffer --speculative-algorithm EAGLE --speculative-num-steps 3
      --speculative-eagle-topk 1 --speculative-num-draft-tokens 4

vllm-kimi-k2-thinking-dcp:
  source: vllm-project/recipes 8959cf6418 models/moonshotai/Kimi-K2-Thinking.yaml
  engine: vllm
  config: deepseek-v3
  modes: [mla, dcp, tp]
  test: test_context_parallel.py::test_each_rank_answers_for_the_positions_that_it_stores
  servers:
    - --tensor-parallel-size 8 --decode-context-parallel-size 8

sglang-glm-5.2-prefill-cp:
  source: sgl-project/sglang ac90b0ba31 docs/docs/advanced_features/prefill_cp.mdx
  engine: sglang
  config: glm-5
  modes: [mla, dsa, prefill-cp]
  test: test_parallel.py::test_interleaved_prefill_where_a_rank_has_no_row_for_a_request
  servers:
    - --tp 8 --dp 1 --attn-cp-size 8 --enable-prefill-cp --cp-strategy interleave --attention-backend dsa

sglang-deepseek-v3.1-pp:
  source: sgl-project/sglang 0b1634b4da docs/docs/advanced_features/pipeline_parallelism.mdx
  engine: sglang
  config: deepseek-v3
  modes: [mla, pp, tp, multi-node]
  test: test_parallel.py::test_a_fault_on_all_stages_of_two_nodes_is_one_finding
  servers:
    - --nnodes 4 --tp 8 --pp-size 4 --disable-radix-cache --attention-backend fa3 --chunked-prefill-size 4096
