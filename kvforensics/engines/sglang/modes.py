"""Settings under which the adapter cannot record. `doctor` imports this too, without an engine."""

from collections.abc import Callable
from typing import Any

SUPPORTED_BACKENDS = (
    *("fa3", "fa4", "flashinfer", "triton", "trtllm_mha"),
    *("flashmla", "trtllm_mla", "cutedsl_mla", "cutlass_mla", "dsa", "nsa"),
    *("torch_native", "intel_amx"),
)
_SPECULATIVE_ALGORITHMS = ("EAGLE", "EAGLE3", "NEXTN", "STANDALONE", "NGRAM")
_SWITCHES = {
    "enable_lmcache": "an external cache",
    "enable_flexkv": "an external cache",
    "enable_unified_cache_external_linker": "an external cache",
    "enable_hisparse": "sparse attention from host memory",
    "enable_unified_memory": "unified memory",
    "enable_kv_cache_sharding": "a sharded cache",
    "enable_dsa_cache_layer_split": "a sharded cache",
    "enable_pd_role_switch": "switching between prefill and decode",
    "disaggregation_decode_enable_offload_kvcache": "offloading on a decode server",
    "enable_multi_layer_eagle": "speculative decoding by multi-layer EAGLE",
    "enable_nvidia_megakernel": "a megakernel",
    "enable_amd_monokernel": "a megakernel",
    "enable_pdmux": "prefill and decode on shared streams",
    "enable_mis": "multi-item scoring",
    "enable_int8_mamba_checkpoint": "quantised checkpoints of recurrent state",
    "enable_linear_replayssm": "recurrent state that is written lazily",
    "dllm_algorithm": "a diffusion model",
}
_SIZES = {"pp_size": "pipeline parallelism", "attn_cp_size": "context parallelism", "dcp_size": "context parallelism"}


def unmodelled_modes(setting: Callable[[str], Any]) -> list[str]:
    """Modes whose use of the cache would be mistaken for faults. `setting` returns a falsy value for what is off."""
    modes = [mode for name, mode in _SWITCHES.items() if setting(name)]
    modes += [mode for name, mode in _SIZES.items() if str(setting(name) or 1) != "1"]
    algorithm = setting("speculative_algorithm")
    if algorithm and str(algorithm).upper() not in _SPECULATIVE_ALGORITHMS:
        modes.append(f"speculative decoding by {algorithm}")
    if setting("enable_hierarchical_cache") and setting("disaggregation_mode") == "decode":
        modes.append("the host tier on a decode server")
    if setting("enable_hierarchical_cache") and setting("hicache_host_memory_mode") == "buffer_only":
        modes.append("a host tier that only buffers for storage")
    return list(dict.fromkeys(modes))
