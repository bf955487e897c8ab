"""What the adapter cannot watch, as far as vLLM's settings tell. `doctor` reads this too, without an engine."""

from collections.abc import Callable
from typing import Any

READ_CONNECTORS = ("ExampleConnector", "NixlConnector", "OffloadingConnector", "SimpleCPUOffloadConnector")
# A sparse model's indexer goes through the same table, but packs each page's keys and scales apart.
INDEXERS = ("DEEPSEEK_V32_INDEXER",)
# These read through the common block table, and keep each token's KV in a row of its own.
KNOWN_BACKENDS = (
    *("FLASH_ATTN", "FLASHINFER", "FLASHINFER_TS", "TRITON_ATTN", "FLEX_ATTENTION"),
    *("FLASH_ATTN_DIFFKV", "TRITON_ATTN_DIFFKV", "TRITON_FLASHINFER", "TRITON_FLASH_ATTN"),
    *("FLASHMLA", "FLASH_ATTN_MLA", "FLASHINFER_MLA", "CUTLASS_MLA", "TRITON_MLA", "TOKENSPEED_MLA"),
    *("FLASHMLA_SPARSE", "FLASH_ATTN_MLA_SPARSE", "FLASH_ATTN_MLA_SPARSE_FA4"),
    *("FLASHINFER_MLA_SPARSE", "FLASHINFER_MLA_SPARSE_SM90", "FLASHINFER_MLA_SPARSE_SM120"),
)
# Whatever the backend, these keep a page's scales after all of its values, so a token has no row of its own.
PAGE_PACKED_DTYPES = ("nvfp4", "nvfp4_4over6")
_SWITCHES = {
    "hisparse_config": "sparse attention from host memory",
    "use_replayssm": "recurrent state that is written lazily",
    "enable_elastic_ep": "elastic expert parallelism",
}
_CONTEXT_PARALLEL_SIZES = ("decode_context_parallel_size", "prefill_context_parallel_size")


def unmodelled(setting: Callable[[str], Any]) -> list[str]:
    """Modes in which slots are written or read in ways that we would take for faults. What is off must be falsy."""
    modes = [mode for name, mode in _SWITCHES.items() if setting(name)]
    if any(str(setting(name) or 1) != "1" for name in _CONTEXT_PARALLEL_SIZES):
        modes.append("context parallelism")
    if setting("mamba_cache_mode") == "all":
        modes.append("recurrent state kept for every block")
    return modes
