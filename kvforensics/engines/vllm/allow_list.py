"""vLLM's classes whose use of the KV cache we have checked in its source. `doctor` imports this too, without vLLM.

A class is matched by its exact module and name, not by its bases or by `get_name()`: ROCm's AITER backend calls
itself FLASH_ATTN, and may shuffle the tokens of a page together.
"""


def path_of(cls: type) -> str:
    return f"{cls.__module__}.{cls.__name__}"


def _backends(names: dict[str, str]) -> dict[str, str]:
    return {f"vllm.v1.attention.backends.{path}": name for path, name in names.items()}


# Each class, with its name in flags and logs. These use the common block table, and `kv_views` knows their pages.
ATTENTION_BACKENDS = _backends(
    {
        "flash_attn.FlashAttentionBackend": "FLASH_ATTN",
        "flash_attn_diffkv.FlashAttentionDiffKVBackend": "FLASH_ATTN_DIFFKV",
        "flashinfer.FlashInferBackend": "FLASHINFER",
        "flashinfer_ts.FlashInferTSBackend": "FLASHINFER_TS",
        "flex_attention.FlexAttentionBackend": "FLEX_ATTENTION",
        "rocm_aiter_fa.AiterFlashAttentionBackend": "ROCM_AITER_FA",
        "rocm_aiter_unified_attn.RocmAiterUnifiedAttentionBackend": "ROCM_AITER_UNIFIED_ATTN",
        "rocm_attn.RocmAttentionBackend": "ROCM_ATTN",
        "triton_attn.TritonAttentionBackend": "TRITON_ATTN",
        "triton_attn_diffkv.TritonAttentionDiffKVBackend": "TRITON_ATTN_DIFFKV",
        "triton_flash_attn.TritonFlashAttentionBackend": "TRITON_FLASH_ATTN",
        "triton_flashinfer.TritonFlashInferBackend": "TRITON_FLASHINFER",
        "mla.cutlass_mla.CutlassMLABackend": "CUTLASS_MLA",
        "mla.flashattn_mla.FlashAttnMLABackend": "FLASH_ATTN_MLA",
        "mla.flashattn_mla_sparse.FlashAttnMLASparseBackend": "FLASH_ATTN_MLA_SPARSE",
        "mla.flashattn_mla_sparse.FlashAttnMLASparseFA4Backend": "FLASH_ATTN_MLA_SPARSE_FA4",
        "mla.flashinfer_mla.FlashInferMLABackend": "FLASHINFER_MLA",
        "mla.flashinfer_mla_sparse.FlashInferMLASparseTRTLLMBackend": "FLASHINFER_MLA_SPARSE",
        "mla.flashinfer_mla_sparse.FlashInferMLASparseSM120Backend": "FLASHINFER_MLA_SPARSE_SM120",
        "mla.flashinfer_mla_sparse_sm90.FlashInferMLASparseSM90Backend": "FLASHINFER_MLA_SPARSE_SM90",
        "mla.flashmla.FlashMLABackend": "FLASHMLA",
        "mla.flashmla_sparse.FlashMLASparseBackend": "FLASHMLA_SPARSE",
        "mla.rocm_aiter_mla.AiterMLABackend": "ROCM_AITER_MLA",
        "mla.tokenspeed_mla.TokenspeedMLABackend": "TOKENSPEED_MLA",
        "mla.triton_mla.TritonMLABackend": "TRITON_MLA",
    }
)
# A sparse model's indexer goes through the same table. A page has all its keys first, and then all their scales.
INDEXER_BACKENDS = _backends(
    {
        "mla.indexer.DeepseekV32IndexerBackend": "DEEPSEEK_V32_INDEXER",
        "mla.indexer.DeepseekV4IndexerBackend": "DEEPSEEK_V4_INDEXER",
        "mla.indexer.Glm5NextIndexerBackend": "DEEPSEEK_V32_INDEXER",
    }
)
INDEXER_LAYERS = (
    "vllm.model_executor.models.deepseek_v2.DeepseekV32IndexerCache",
    "vllm.models.deepseek_v4.attention.DeepseekV4IndexerCache",
    "vllm.models.glm5next.common.attention.Glm5NextIndexerCache",
)
# GLM-5.3-Flash's ring of the indexer keys that are not yet pooled.
TAIL_BACKENDS = _backends({"mla.indexer.KpoolTailBackend": "KPOOL_TAIL"})
# DeepSeek V4's compressed KV, sliding window and compressor state. In fp8_ds_mla, a page has its scales last too.
DEEPSEEK_V4_BACKENDS = {
    f"vllm.models.deepseek_v4.{path}": name
    for path, name in {
        "sparse_mla.DeepseekV4FlashMLABackend": "FLASHMLA_SPARSE_DSV4",
        "nvidia.flashmla.DeepseekSparseSWAFlashMLABackend": "DEEPSEEK_SPARSE_SWA",
        "nvidia.flashinfer_sparse.DeepseekV4FlashInferMLASparseBackend": "FLASHINFER_MLA_SPARSE_DSV4",
        "nvidia.flashinfer_sparse.DeepseekSparseSWAFlashInferBackend": "DEEPSEEK_SPARSE_SWA",
        "compressor.CompressorBackend": "CompressorBackend",
    }.items()
}
PAGED_BACKENDS = ATTENTION_BACKENDS | INDEXER_BACKENDS | DEEPSEEK_V4_BACKENDS | TAIL_BACKENDS
STATE_BACKENDS = _backends(
    {
        "gdn_attn.GDNAttentionBackend": "GDN_ATTN",
        "linear_attn.LinearAttentionBackend": "LINEAR_ATTN",
        "linear_attn.BailingLinearAttentionBackend": "BAILING_LINEAR_ATTN",
        "mamba1_attn.Mamba1AttentionBackend": "MAMBA1_ATTN",
        "mamba2_attn.Mamba2AttentionBackend": "MAMBA2_ATTN",
        "short_conv_attn.ShortConvAttentionBackend": "SHORT_CONV_ATTN",
        "short_conv_attn.PleShortConvAttentionBackend": "PLE_SHORT_CONV_ATTN",
    }
) | {
    "vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn.QwenGDNAttentionBackend": "GDN_ATTN",
    "vllm.models.kimi_k3.nvidia.kda_metadata.KimiK3KDAAttentionBackend": "KIMI_K3_KDA",
    "vllm.models.kimi_k3.amd.kda_metadata.KimiK3ROCmKDABackend": "KIMI_K3_KDA_ROCM",
}
# These keep a block for each draft's state.
DRAFT_STATE_BACKENDS = {path: name for path, name in STATE_BACKENDS.items() if name in ("GDN_ATTN", "MAMBA2_ATTN")}
BACKENDS = PAGED_BACKENDS | STATE_BACKENDS
# Where those backends' metadata builders are. A plug-in can give a known backend another.
BUILDER_PACKAGES = (
    "vllm.v1.attention.backends.",
    "vllm.model_executor.layers.attention.",
    "vllm.models.kimi_k3.",
    "vllm.models.deepseek_v4.",
)
CHUNKED_LOCAL_BUILDER = "create_chunked_local_attention_backend.<locals>.ChunkedLocalAttentionBuilder"

SPECS = {
    f"vllm.v1.kv_cache_interface.{name}"
    for name in ("AttentionSpec", "FullAttentionSpec", "MLAAttentionSpec", "SlidingWindowSpec", "MambaSpec")
}
RUNNERS = {
    f"vllm.v1.worker.{path}"
    for path in (
        "gpu.model_runner.GPUModelRunner",
        "gpu_model_runner.GPUModelRunner",
        "cpu.model_runner.CPUModelRunner",
        "cpu_model_runner.CPUModelRunner",
        "xpu_model_runner.XPUModelRunner",
        "xpu_model_runner.XPUModelRunnerV2",
    )
}

# Cache types in which a token's row holds all of its bytes. Others, such as nvfp4, keep a page's scales apart.
CACHE_DTYPES = ("auto", "float16", "bfloat16", "fp8", "fp8_e4m3", "fp8_e5m2", "fp8_ds_mla")
# TRITON_ATTN keeps the scales of these within the row.
TRITON_CACHE_DTYPES = ("int8_per_token_head", "fp8_per_token_head")
