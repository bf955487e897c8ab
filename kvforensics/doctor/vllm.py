"""From vLLM's version, flags and start-up log to what would go unobserved and which published leaks apply."""

from packaging.version import Version

from kvforensics.doctor.diagnosis import Diagnosis, Leak
from kvforensics.doctor.settings import EngineSettings, is_on
from kvforensics.doctor.vllm_flags import from_flags
from kvforensics.doctor.vllm_log import from_log
from kvforensics.engines.modes import Setup
from kvforensics.engines.vllm import modes

_SUPPORTED = ("0.29.0", "0.35.0")
_BACKEND_SETTINGS = (
    "attention_backend",
    "attention_config.backend",
    "speculative_config.attention_backend",
    "chosen_backends",
)
_WITHOUT_KV = ("TORCH_SDPA",)  # the log lists an image encoder's attention too
_GATED_DELTA_NETS = ("Qwen3Next", "Qwen3_5", "Qwen4Exp", "OlmoHybrid", "InternS2", "BailingMoeV3", "KimiLinear")
_RELOADED_ADAPTER = (
    "new weights under an adapter's name and path are served the old weights' cached KV; give each version its own path"
    "\n    https://github.com/vllm-project/vllm/issues/42125"
)


def _connector(settings: EngineSettings) -> str | None:
    if is_on(settings, "kv_offloading_size"):
        return "LMCacheMPConnector" if settings.get("kv_offloading_backend") == "lmcache" else "OffloadingConnector"
    if not is_on(settings, "kv_transfer_config.kv_connector"):
        return None
    name = settings["kv_transfer_config.kv_connector"]
    return "NixlConnector" if name == "NixlPullConnector" else name  # two names of one class


def _has_feature(settings: EngineSettings, setting: str) -> bool | None:
    """Whether a leak's precondition holds. None if the settings do not say."""
    connector = _connector(settings)
    if setting == "gated_delta_net":
        return settings["architecture"].startswith(_GATED_DELTA_NETS) if "architecture" in settings else None
    if setting == "loading_connector" and connector:
        return settings.get("kv_transfer_config.kv_role") != "kv_producer"
    if setting == "enable_lora" and setting in settings:
        # A connector may look blocks up by the same hashes as the prefix cache.
        return is_on(settings, setting) and bool(connector or settings.get("enable_prefix_caching") != "False")
    return False if "model" in settings else None


def _check_leak(diagnosis: Diagnosis, settings: EngineSettings, leak: Leak) -> None:
    applies = _has_feature(settings, leak.setting)
    if applies is None and "model" in settings:
        # It depends on the model, not on a flag, and few models are affected: do not fail the command for it.
        diagnosis.unknown.append(f"whether this leak applies (add --log FILE): {leak.describe(certain=False)}")
    elif applies is not False:
        diagnosis.leaks.append(leak.describe(certain=bool(applies)))


def _check_modes(diagnosis: Diagnosis, settings: EngineSettings) -> None:
    connector = _connector(settings)
    enabled: dict[str, object] = {name: value for name, value in settings.items() if is_on(settings, name)}
    if connector == "HiSparseConnector" or "attention_config.hisparse_config" in enabled:
        enabled["hisparse_config"] = "True"
    names = [name for name in settings if name in _BACKEND_SETTINGS or ".backend_per_kind." in name]
    listed = " ".join(settings[name] for name in names if is_on(settings, name))
    backends = [backend for backend in listed.upper().split() if backend not in ("AUTO", *_WITHOUT_KV)]
    if "rocm" in settings:
        backends = ["ROCM_AITER_FA" if backend == "FLASH_ATTN" else backend for backend in backends]
    enabled |= {"backends": backends, "connectors": [connector] if connector else []}
    diagnosis.check_modes(modes.MODES, Setup(enabled.get))
    if not backends:
        diagnosis.add_unknown_backend()


def _size(settings: EngineSettings, name: str) -> int:
    return int(settings[name]) if settings.get(name, "").isdecimal() else 0


def diagnose(version: str | None, flags: list[str], log: str) -> Diagnosis:
    settings = from_flags(flags) | from_log(log)
    diagnosis = Diagnosis()
    for leak in diagnosis.check_release("vllm", version, _SUPPORTED[0]):
        _check_leak(diagnosis, settings, leak)
    if version and Version(version) > Version(_SUPPORTED[0]) and Version(version).base_version not in _SUPPORTED:
        diagnosis.unknown.append(f"this release: only {' and '.join(_SUPPORTED)} are tested")
    if "config" in settings and "model" not in settings:
        diagnosis.unknown.append("the settings in the file of --config: add --log FILE")
    if _has_feature(settings, "enable_lora"):
        diagnosis.hazards.append(_RELOADED_ADAPTER)
    _check_modes(diagnosis, settings)
    diagnosis.check_pool(_size(settings, "pool"), _size(settings, "max_model_len"))
    diagnosis.unknown.append("the model's cache: docs/vllm.md lists the kinds that are modelled")
    return diagnosis
