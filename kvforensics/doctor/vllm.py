"""From vLLM's version, flags and start-up log to what would go unobserved and which published leaks apply."""

from packaging.version import Version

from kvforensics.doctor.diagnosis import Diagnosis, Leak
from kvforensics.doctor.settings import EngineSettings, is_on
from kvforensics.doctor.vllm_flags import from_flags
from kvforensics.doctor.vllm_log import from_log
from kvforensics.engines.vllm import allow_list, modes

_SUPPORTED = ("0.29.0", "0.35.0")
_BACKEND_SETTINGS = (
    *("attention_backend", "attention_config.backend", "speculative_config.attention_backend"),
    "chosen_backends",
)
_WITHOUT_KV = ("TORCH_SDPA",)  # the log lists an image encoder's attention too
_GATED_DELTA_NETS = ("Qwen3Next", "Qwen3_5", "Qwen4Exp", "OlmoHybrid", "InternS2", "BailingMoeV3", "KimiLinear")
_RELOADED_ADAPTER = (
    "new weights under an adapter's name and path are served the old weights' cached KV; give each version its own path"
    "\n    https://github.com/vllm-project/vllm/issues/42125"
)


def _connector(setup: EngineSettings) -> str | None:
    if is_on(setup, "kv_offloading_size"):
        return "LMCacheMPConnector" if setup.get("kv_offloading_backend") == "lmcache" else "OffloadingConnector"
    if not is_on(setup, "kv_transfer_config.kv_connector"):
        return None
    name = setup["kv_transfer_config.kv_connector"]
    return "NixlConnector" if name == "NixlPullConnector" else name  # two names of one class


def _has(setup: EngineSettings, setting: str) -> bool | None:
    """Whether what a leak needs is there. None where the settings do not tell."""
    connector = _connector(setup)
    if setting == "gated_delta_net":
        return setup["architecture"].startswith(_GATED_DELTA_NETS) if "architecture" in setup else None
    if setting == "loading_connector" and connector:
        return setup.get("kv_transfer_config.kv_role") != "kv_producer"
    if setting == "enable_lora" and setting in setup:
        # A connector may look blocks up by the same hashes as the prefix cache.
        return is_on(setup, setting) and bool(connector or setup.get("enable_prefix_caching") != "False")
    return False if "model" in setup else None


def _check_leak(diagnosis: Diagnosis, setup: EngineSettings, leak: Leak) -> None:
    applies = _has(setup, leak.setting)
    if applies is None and "model" in setup:
        # No flag could tell, and few models have it: that is no ground to fail a whole command.
        diagnosis.unknown.append(f"whether this leak applies (add --log FILE): {leak.described(certain=False)}")
    elif applies is not False:
        diagnosis.leaks.append(leak.described(certain=bool(applies)))


def _check_modes(diagnosis: Diagnosis, setup: EngineSettings) -> None:
    connector = _connector(setup)
    settings = {name: value for name, value in setup.items() if is_on(setup, name)}
    if connector == "HiSparseConnector" or "attention_config.hisparse_config" in settings:
        settings["hisparse_config"] = "True"
    diagnosis.add_unmodelled(modes.unmodelled(settings.get))
    if connector and connector not in modes.READ_CONNECTORS:
        diagnosis.add_gap(connector, "where loaded KV comes from")


def _check_backends(diagnosis: Diagnosis, setup: EngineSettings) -> None:
    names = [name for name in setup if name in _BACKEND_SETTINGS or ".backend_per_kind." in name]
    backends = [each for name in names if is_on(setup, name) for each in setup[name].upper().split() if each != "AUTO"]
    for backend in dict.fromkeys(backends):
        if backend not in (*allow_list.BACKENDS.values(), *_WITHOUT_KV):
            diagnosis.add_gap(f"{backend} attention", "what the kernel reads")
        elif backend == "FLASH_ATTN" and "rocm" in setup:
            diagnosis.add_gap("ROCM_AITER_FA attention, which the log calls FLASH_ATTN", "what the kernel reads")
    dtype = setup.get("kv_cache_dtype", "auto")
    may_be_triton = set(backends) <= {"TRITON_ATTN", *allow_list.STATE_BACKENDS.values(), *_WITHOUT_KV}
    if dtype not in allow_list.CACHE_DTYPES and not (may_be_triton and dtype in allow_list.TRITON_CACHE_DTYPES):
        diagnosis.add_gap(f"a cache of {dtype}", "which bytes are a token's")
    if not backends:
        diagnosis.unknown.append("whether the attention backend that the engine picks is read: add --log FILE")


def _number(setup: EngineSettings, name: str) -> int:
    return int(setup[name]) if setup.get(name, "").isdecimal() else 0


def diagnose(version: str | None, flags: list[str], log: str) -> Diagnosis:
    setup, diagnosis = from_flags(flags) | from_log(log), Diagnosis()
    for leak in diagnosis.check_release("vllm", version, _SUPPORTED[0]):
        _check_leak(diagnosis, setup, leak)
    if version and Version(version) > Version(_SUPPORTED[0]) and Version(version).base_version not in _SUPPORTED:
        diagnosis.unknown.append(f"this release: only {' and '.join(_SUPPORTED)} are tested")
    if "config" in setup and "model" not in setup:
        diagnosis.unknown.append("the settings in the file of --config: add --log FILE")
    if _has(setup, "enable_lora"):
        diagnosis.hazards.append(_RELOADED_ADAPTER)
    _check_modes(diagnosis, setup)
    _check_backends(diagnosis, setup)
    diagnosis.check_pool(_number(setup, "pool"), _number(setup, "max_model_len"))
    diagnosis.unknown.append("the model's cache: docs/vllm.md lists the kinds that are modelled")
    return diagnosis
