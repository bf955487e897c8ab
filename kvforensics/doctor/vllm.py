"""From vLLM's version, flags, start-up log and model to its support, and the published leaks that apply."""

from kvforensics.doctor import lmcache
from kvforensics.doctor.diagnosis import Diagnosis
from kvforensics.doctor.host import NVIDIA_GPUS, Host
from kvforensics.doctor.leaks import ApplyingLeak, Leak
from kvforensics.doctor.model_config import ModelConfig
from kvforensics.doctor.settings import EngineSettings, is_on, value_of
from kvforensics.doctor.vllm_flags import from_flags
from kvforensics.doctor.vllm_log import from_log
from kvforensics.engines.modes import Setup, Trait
from kvforensics.engines.vllm import modes
from kvforensics.engines.vllm.unheld import is_decode, why_unheld

_OWN_CODE = "it brings code that has not been checked"
_UNCHECKED_FLAGS = {
    "worker_cls": _OWN_CODE,
    "scheduler_cls": _OWN_CODE,
    "model_class_overrides": _OWN_CODE,
    "additional_config": "a platform's or a model's own options may change how the cache is used",
    "monokernel": "a persistent kernel may take its slots from elsewhere",
    "kv_cache_dtype_skip_layers": "layers of different types share pages, with padding",
    "mm_encoder_only": "no language model is run",
    "diffusion_config": "KV may depend on later tokens",
    "attention_config.use_non_causal": "KV may depend on later tokens",
}
_DRAFT_METHODS = ("ngram", "ngram_gpu", "suffix", "draft_model", "eagle", "eagle3", "mtp", "dflash", "dspark", "auto")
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
_ADAPTER_IN_STORE = (
    "LMCache 0.5.6 leaves the adapter out of its keys, so adapters are served each other's KV"
    "\n    https://github.com/vllm-project/vllm/issues/44250"
)


def _connectors(settings: EngineSettings) -> list[str]:
    """The outermost first."""
    if is_on(settings, "kv_offloading_size"):
        return ["LMCacheMPConnector" if settings.get("kv_offloading_backend") == "lmcache" else "OffloadingConnector"]
    keys = [key for key in settings if key.startswith("kv_transfer_config.") and key.endswith(".kv_connector")]
    names = [settings[key] for key in sorted(keys, key=len) if is_on(settings, key)]
    return ["NixlConnector" if name == "NixlPullConnector" else name for name in names]  # two names of one class


def _connector_setups(settings: EngineSettings, host: Host, version: str | None) -> list[Setup]:
    """One for each connector, as `why_unheld` takes them."""
    if is_on(settings, "kv_offloading_size"):
        return [Setup({"kv_connector": _connectors(settings)[0], "kv_role": "kv_both"}.get, release=version)]
    setups = []
    for key, name in settings.items():
        if key.startswith("kv_transfer_config.") and key.endswith(".kv_connector") and name != "MultiConnector":
            prefix = key.removesuffix("kv_connector")
            own: dict[str, object] = {
                each.removeprefix(prefix).removeprefix("kv_connector_extra_config."): value_of(settings, each)
                for each in settings
                if each.startswith(prefix)
            }
            own["enable_pd"] = name == "LMCacheConnectorV1" and lmcache.is_disaggregated(settings, host)
            setups.append(Setup(own.get, release=version))
    return setups


def _has_feature(settings: EngineSettings, setting: str) -> bool | None:
    """Whether a leak's precondition holds. None if the settings do not say."""
    connector = _connectors(settings)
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
        diagnosis.open_leaks.append(ApplyingLeak(leak, False))
    elif applies is not False:
        diagnosis.leaks.append(ApplyingLeak(leak, bool(applies)))


def _backends(settings: EngineSettings, hardware: str) -> list[str]:
    names = [name for name in settings if name in _BACKEND_SETTINGS or ".backend_per_kind." in name]
    listed = " ".join(settings[name] for name in names if is_on(settings, name))
    backends = [backend for backend in listed.upper().split() if backend not in ("AUTO", *_WITHOUT_KV)]
    if hardware == "amd":  # its log calls that FLASH_ATTN
        return ["ROCM_AITER_FA" if backend == "FLASH_ATTN" else backend for backend in backends]
    return backends or (["CPU_ATTN"] if hardware == "cpu" else [])


def _uses_lmcache(settings: EngineSettings) -> bool:
    return any(name.startswith("LMCache") for name in _connectors(settings))


def _speculative_method(settings: EngineSettings) -> str | None:
    """`auto` where vLLM infers it from the draft model."""
    method = value_of(settings, "speculative_config.method") or value_of(settings, "spec_method")
    if method:
        return "mtp" if method.endswith("_mtp") else method
    return "auto" if is_on(settings, "speculative_config") or is_on(settings, "spec_model") else None


def _traits(settings: EngineSettings, model: ModelConfig | None) -> frozenset[Trait]:
    turned_off = {Trait.MEDIA: "language_model_only", Trait.WINDOW: "disable_sliding_window"}
    traits = model.traits if model else frozenset()
    return traits - {trait for trait, setting in turned_off.items() if is_on(settings, setting)}


def _may_shuffle_cache(settings: EngineSettings, host: Host) -> bool:
    """AITER's fused write does so too. It is compiled in only if the graph is not split at the write."""
    unsplit = any(name.endswith(("use_inductor_graph_partition", "splitting_ops")) for name in settings)
    return host.is_set("VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT") or (unsplit and host.is_set("VLLM_ROCM_USE_AITER"))


def _predict(settings: EngineSettings, model: ModelConfig | None, host: Host, version: str | None) -> Setup:
    predicted: dict[str, object] = {name: value_of(settings, name) for name in settings}
    connectors = _connectors(settings)
    hardware = _hardware(settings, host, version)
    predicted |= {
        "backends": _backends(settings, hardware),
        "connectors": connectors,
        "speculative_method": _speculative_method(settings),
        "hisparse_config": "HiSparseConnector" in connectors or is_on(settings, "attention_config.hisparse_config"),
        "lossy_store": _uses_lmcache(settings) and lmcache.changes_kv(settings, host),
        "other_hardware": hardware not in NVIDIA_GPUS,
        "shuffled_cache": hardware == "amd" and _may_shuffle_cache(settings, host),
        "other_front_end": is_on(settings, "grpc") or host.is_set("VLLM_USE_RUST_FRONTEND"),
    }
    return Setup(predicted.get, _traits(settings, model), version)


def _hardware(settings: EngineSettings, host: Host, version: str | None) -> str:
    return "amd" if "rocm" in settings else host.hardware_of(version)


def _check_unchecked(diagnosis: Diagnosis, settings: EngineSettings, setup: Setup) -> None:
    diagnosis.check_settings(settings, _UNCHECKED_FLAGS)
    method = setup.value("speculative_method")
    if method and method not in _DRAFT_METHODS:
        diagnosis.unchecked.append(f"the speculative method {method}: its use of the cache is not known")
    if setup.has(Trait.RECURRENT, Trait.SPARSE) and not setup.has(Trait.POOLED_INDEXER):
        diagnosis.unchecked.append("an indexer beside recurrent state: the model may have a backend of its own for it")
    if setup.has(Trait.SHARED_KV) and setup.on("kv_sharing_fast_prefill"):
        diagnosis.unchecked.append("--kv-sharing-fast-prefill: some layers get attention metadata of their own")
    if setup.value("attention_config.indexer_kv_dtype") not in ("", "auto", "fp8"):
        diagnosis.unchecked.append("indexer_kv_dtype: which bytes of the indexer's cache are a token's is not known")


def _check_connectors(diagnosis: Diagnosis, settings: EngineSettings, setup: Setup, host: Host) -> None:
    diagnosis.is_disaggregated = modes.uses_nixl(setup)
    if diagnosis.is_disaggregated:
        diagnosis.assumed.append("the other side of the transfer is captured with the same key, and has as many stages")
    connectors = _connector_setups(settings, host, setup.release)
    diagnosis.unguarded += filter(None, map(why_unheld, connectors))
    for connector in filter(is_decode, connectors):
        if connector.value("kv_connector").startswith("Nixl"):
            diagnosis.receives_kv = True
        else:
            diagnosis.needs_one_collector = True
    if modes.stores(setup):
        diagnosis.assume_store_is_recorded()
    if _uses_lmcache(settings) and lmcache.changes_kv(settings, host) is None:
        diagnosis.missing.append("LMCache's settings: the file of LMCACHE_CONFIG_FILE cannot be read here")
    if _uses_lmcache(settings) and setup.on("enable_lora"):
        diagnosis.hazards.append(_ADAPTER_IN_STORE)


def _size(settings: EngineSettings, name: str) -> int:
    return int(settings[name]) if settings.get(name, "").isdecimal() else 0


def diagnose(version: str | None, flags: list[str], log: str, host: Host | None = None) -> Diagnosis:
    host = host or Host()
    command = from_flags(flags)
    logged = from_log(log)
    settings = command.settings | logged
    model = host.config_of(
        value_of(settings, "hf_config_path") or settings.get("model_path"),
        host.model_config,
        value_of(settings, "revision"),
        value_of(settings, "download_dir"),
        command.config_overrides,
    )
    if model:
        settings.setdefault("architecture", model.architecture)
    diagnosis = Diagnosis()
    for leak in diagnosis.check_release("vllm", version, modes.RELEASES):
        _check_leak(diagnosis, settings, leak)
    if _has_feature(settings, "enable_lora"):
        diagnosis.hazards.append(_RELOADED_ADAPTER)
    diagnosis.check_command(command, is_whole="model" in settings, is_logged="model" in logged)
    diagnosis.check_model("vllm", model)
    if model and model.architecture != settings["architecture"]:
        diagnosis.missing.append(
            f"the config of {settings['architecture']}, which the log names: add --model-config FILE"
        )
    if is_on(logged, "hf_overrides") and not command.config_overrides:
        diagnosis.missing.append("what --hf-overrides changes in the model's config: add --flags")
    setup = _predict(settings, model, host, version)
    diagnosis.check_modes(modes.MODES, setup)
    _check_unchecked(diagnosis, settings, setup)
    if not setup.values("backends"):
        diagnosis.check_default_backend(_hardware(settings, host, version))
    _check_connectors(diagnosis, settings, setup, host)
    diagnosis.check_hosts(_size(settings, "nnodes"), _size(settings, "data_parallel_size"))
    diagnosis.check_pool(_size(settings, "pool"), _size(settings, "max_model_len"))
    return diagnosis
