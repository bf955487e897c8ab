"""From SGLang's version, flags, start-up log and model to its support, and the published leaks that apply."""

import functools
import re

from kvforensics.doctor import known_names, lmcache
from kvforensics.doctor.command_line import CommandLine, is_flag, json_object, read_flags
from kvforensics.doctor.diagnosis import Diagnosis
from kvforensics.doctor.host import NVIDIA_GPUS, Host
from kvforensics.doctor.leaks import ApplyingLeak
from kvforensics.doctor.model_config import ModelConfig
from kvforensics.doctor.settings import EngineSettings, is_on, scale, value_of
from kvforensics.engines.modes import Setup, Trait
from kvforensics.engines.sglang import modes

LOG_MARKS = ("server_args=", "max_total_num_tokens=")

_OWN_CODE = "it brings code that has not been checked"
_UNCHECKED_FLAGS = {
    "forward_hooks": _OWN_CODE,
    "decoupled_spec_role": "drafts come from another process",
    "training_free_loop": "a layer runs more than once in a step",
    "is_embedding": "such a model may attend in both directions, or keep no KV",
    "encoder_only": "no language model is run",
    "elastic_ep_backend": "ranks come and go",
    "optimistic_prefill_attempts": "a prefill starts before its transfer is set up",
    "enable_encoder_swa_bounded_replay": "a window is recomputed from part of its context",
    "enable_decoder_swa_bounded_replay": "a window is recomputed from part of its context",
    "indexer_kv_cache_dtype": "which bytes of the indexer's cache are a token's is not known",
}
_UNCHECKED_VARIABLES = ("SGLANG_EXTERNAL_MODEL_PACKAGE", "SGLANG_PLATFORM", "SGLANG_USE_MLX")
_CHECKED_VALUES = {
    "device": ("cuda", "cpu"),
    "kv_cache_dtype": ("auto", "bf16", "bfloat16", "fp8_e4m3", "fp8_e5m2", "mxfp8"),
    "radix_cache_backend": ("flexkv",),
    "model_impl": ("auto", "sglang", "transformers"),
    "disaggregation_transfer_backend": ("mooncake", "mooncake_tcp", "nixl", "mori"),
    "disaggregation_decode_host_receive_threshold": ("1", "1.0"),
}
_OTHER_NAMES = {
    "context_len": "context_length",
    "max_total_num_tokens": "max_total_tokens",
    "enable_prefill_context_parallel": "enable_prefill_cp",
    "enable_dsa_prefill_context_parallel": "enable_prefill_cp",
    "enable_nsa_prefill_context_parallel": "enable_prefill_cp",
}
# SGLang decides these by the architecture's name.
_MEDIA_OFF_BY_DEFAULT = ("Gemma3For", "Llama4For", "Step3VLFor")
_MULTI_LAYER_EAGLE = ("MiMoV2", "Step3p5", "Step3p7", "GigaChat35")
_FROZEN_KV_DRAFTS = ("Gemma4AssistantForCausalLM", "Gemma4UnifiedAssistantForCausalLM")

# For standard and for latent attention. A model may pick another, but then one that is read in the same modes.
_DEFAULT_BACKENDS = {
    "hopper": ("fa3", "fa3"),
    "blackwell": ("trtllm_mha", "trtllm_mla"),
    "ampere": ("flashinfer", "triton"),
    "amd": ("aiter", None),
    "cpu": (None, None),
}
_POST_VERIFY_GRAPHS = ("SGLANG_ENABLE_EAGLE_POST_VERIFY_CUDA_GRAPH", "SGLANG_ENABLE_NV_MEGA_RUNTIME_OPTIMIZATION")

_ADAPTER_IN_STORE = (
    "0.5.19's storage and FlexKV leave the adapter out of their keys, so adapters are served each other's KV"
    "\n    https://github.com/sgl-project/sglang/issues/26747"
)
_ADAPTER_ID_AS_KEY = (
    "a request whose extra_key is an adapter's id shares that adapter's cached KV; keep clients from setting extra_key"
    "\n    https://github.com/sgl-project/sglang/issues/24638"
)

_LOGGED = re.compile(r"""\b(\w+)(?:=|['"]:\s*)['"]?([\w./~-]+)""")
_LOGGED_OVERRIDES = re.compile(r"""json_model_override_args(?:=|': )'(\{.*?\})'""")
_PREFILL_GRAPH = re.compile(r"""['"]prefill['"]:\s*\{[^{}]*['"]backend['"]:\s*['"](\w+)""")


def _from_flags(words: list[str]) -> CommandLine:
    command = CommandLine()
    for flag, value in read_flags(words, command):
        positive = re.sub(r"^--no-", "--", flag)
        spelling = flag[2:].replace("-", "_")
        if name := _OTHER_NAMES.get(spelling) or known_names.setting_of("sglang", positive):
            command.settings[_OTHER_NAMES.get(name, name)] = (value or "True") if positive == flag else "False"
        else:
            command.unknown_flags.append(flag)
    after_serve = words[words.index("serve") + 1 :] if "serve" in words[:2] else []
    if after_serve and not is_flag(after_serve[0]):
        command.settings["model_path"] = after_serve[0]
    return command


def _from_log(log: str) -> EngineSettings:
    lines = "\n".join(line for line in log.splitlines() if any(mark in line for mark in LOG_MARKS))
    # The later line has what the engine really chose.
    settings = {_OTHER_NAMES.get(name, name): value for name, value in _LOGGED.findall(lines)}
    if overrides := _LOGGED_OVERRIDES.findall(lines):
        settings["json_model_override_args"] = overrides[-1]
    return settings


def _size(settings: EngineSettings, name: str) -> int:
    """0 where it is not given. SGLang reads 2k as 2,000 and 2Ki as 2,048."""
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)([kKMG]?)(i?)", settings.get(name, ""))
    if match is None:
        return 0
    number, unit, binary = match.groups()
    return scale(number, unit, base=1024 if binary else 1000)


def _config_of(host: Host, settings: EngineSettings) -> ModelConfig | None:
    overrides = json_object("--json-model-override-args", value_of(settings, "json_model_override_args") or "{}")
    revision = value_of(settings, "revision")
    download_dir = value_of(settings, "download_dir")
    return host.config_of(value_of(settings, "model_path"), host.model_config, revision, download_dir, overrides)


def _resolve_drafts(settings: EngineSettings, model: ModelConfig | None, host: Host, diagnosis: Diagnosis) -> None:
    if settings.get("speculative_algorithm", "").upper() not in ("EAGLE", "NEXTN"):
        return
    if model and model.architecture.startswith(_MULTI_LAYER_EAGLE):
        settings["enable_multi_layer_eagle"] = "True"
    path = value_of(settings, "speculative_draft_model_path")
    if path is None:
        return
    revision = value_of(settings, "speculative_draft_model_revision")
    draft = host.config_of(path, host.draft_config, revision, value_of(settings, "download_dir"), {})
    if draft is None:
        diagnosis.missing.append("whether the draft model reads the target's KV: add --draft-config FILE")
    elif draft.architecture in _FROZEN_KV_DRAFTS:
        settings["speculative_algorithm"] = "FROZEN_KV_MTP"


def _traits(settings: EngineSettings, model: ModelConfig | None) -> frozenset[Trait]:
    if model is None:
        return frozenset()
    is_off_by_default = model.architecture.startswith(_MEDIA_OFF_BY_DEFAULT) and not is_on(
        settings, "enable_multimodal"
    )
    turned_off = {
        Trait.MEDIA: is_off_by_default
        or is_on(settings, "disable_multimodal")
        or is_on(settings, "language_model_only"),
        Trait.WINDOW: is_on(settings, "disable_hybrid_swa_memory"),
    }
    return model.traits - {trait for trait, is_off in turned_off.items() if is_off}


def _derive(settings: EngineSettings, logged: EngineSettings, host: Host, text: str) -> None:
    """Settings that SGLang works out as it starts, or that its caches take from variables."""
    if is_on(settings, "enable_prefill_cp") and "attn_cp_size" not in logged and _size(settings, "tp_size") != 1:
        settings["attn_cp_size"] = "as the model decides"
    if graph := _PREFILL_GRAPH.search(text):
        settings["cuda_graph_backend_prefill"] = graph[1]
    packs_keys = any(is_on(settings, name) for name in settings if name.endswith("_fp4_indexer"))
    settings["use_fp4_indexer"] = str(packs_keys)
    settings["use_hnd"] = str(host.is_set("SGLANG_USE_HND_KVCACHE"))
    settings["other_compressed_layout"] = str(host.is_set("SGLANG_OPT_USE_ONLINE_COMPRESS"))
    settings["radix_cache"] = str(not is_on(settings, "disable_radix_cache"))
    if is_on(settings, "speculative_algorithm"):
        # The second variable is the default of the first.
        variable = next((name for name in _POST_VERIFY_GRAPHS if name in host.environment), _POST_VERIFY_GRAPHS[0])
        settings["post_verify_graphs"] = str(host.is_set(variable))
        verifies_in_flashinfer = settings.get("linear_attn_verify_backend") == "flashinfer"
        settings["fused_accept_state"] = str(verifies_in_flashinfer and is_on(settings, "disable_radix_cache"))


def _default_backend(setup: Setup, hardware: str) -> str | None:
    if setup.has(Trait.POOLED):
        return "dsv4"
    if setup.has(Trait.SPARSE):
        return "dsa"
    standard, latent = _DEFAULT_BACKENDS[hardware]
    return latent if setup.has(Trait.LATENT) else standard


def _check_unchecked(diagnosis: Diagnosis, settings: EngineSettings, setup: Setup, host: Host) -> None:
    diagnosis.check_settings(settings, _UNCHECKED_FLAGS)
    for name, values in _CHECKED_VALUES.items():
        if is_on(settings, name) and settings[name] not in values:
            diagnosis.unchecked.append(
                f"--{name.replace('_', '-')} {settings[name]}: its use of the cache is not known"
            )
    diagnosis.unchecked += [f"{name}: {_OWN_CODE}" for name in _UNCHECKED_VARIABLES if host.is_set(name)]
    if setup.on("disaggregation_decode_enable_radix_cache") and not setup.on("enable_hierarchical_cache"):
        diagnosis.unchecked.append("a radix cache on a decode server: it has run only with the host tier")
    for trait in (Trait.NO_ATTENTION, Trait.PREFIX_LM):
        if setup.has(trait):
            diagnosis.unchecked.append(f"a model with {trait.value}: none has run")


def _check_store(diagnosis: Diagnosis, settings: EngineSettings, setup: Setup, host: Host) -> None:
    diagnosis.assume_store_is_recorded()
    if setup.on("enable_lmcache") and lmcache.changes_kv(settings, host) is not False:
        diagnosis.unchecked.append("LMCache's settings: they compress or blend KV, or their file cannot be read here")
    is_flexkv = setup.on("enable_flexkv") or setup.value("radix_cache_backend") == "flexkv"
    if setup.on("enable_lora", "lora_paths") and (is_flexkv or setup.older_than("0.5.22")):
        diagnosis.hazards.append(_ADAPTER_IN_STORE)


def diagnose(version: str | None, flags: list[str], log: str, host: Host | None = None) -> Diagnosis:
    host = host or Host()
    command = _from_flags(flags)
    logged = _from_log(log)
    settings = command.settings | logged
    model = _config_of(host, settings)
    # Without a model path this is only part of the command, and the rest may turn any setting on.
    is_whole = "model_path" in settings
    diagnosis = Diagnosis()
    if "speculative_algorithm" not in logged:
        _resolve_drafts(settings, model, host, diagnosis)
    _derive(settings, logged, host, f"{log} {settings.get('cuda_graph_config')}")
    for leak in diagnosis.check_release("sglang", version, modes.RELEASES):
        certain = is_on(settings, leak.setting)
        if certain or not is_whole:
            diagnosis.leaks.append(ApplyingLeak(leak, certain))
    diagnosis.check_command(command, is_whole=is_whole, is_logged="model_path" in logged)
    diagnosis.check_model("sglang", model)
    setup = Setup(functools.partial(value_of, settings), _traits(settings, model), version)
    hardware = "cpu" if settings.get("device") == "cpu" else host.hardware_of(version)
    if len(modes.backends(setup)) < 2:  # for prefill and for decode
        diagnosis.check_default_backend(hardware)
        settings["attention_backend"] = str(model and _default_backend(setup, hardware))
    diagnosis.check_modes(modes.MODES, setup)
    _check_unchecked(diagnosis, settings, setup, host)
    if hardware not in NVIDIA_GPUS and (setup.has(Trait.SPARSE) or setup.has(Trait.POOLED)):
        diagnosis.unchecked.append("sparse attention on other hardware than NVIDIA's: its pages and backends differ")
    if setup.on("enable_lora", "lora_paths") and is_on(settings, "radix_cache"):
        diagnosis.hazards.append(_ADAPTER_ID_AS_KEY)
    if modes.has_store(setup):
        _check_store(diagnosis, settings, setup, host)
    if modes.is_disaggregated(setup):
        diagnosis.is_disaggregated = True
        diagnosis.assumed.append("the other side of the transfer is captured with the same key")
    diagnosis.receives_kv = setup.value("disaggregation_mode") == "decode"
    diagnosis.check_hosts(_size(settings, "nnodes"), max(_size(settings, "dp_size"), _size(settings, "attn_dp_size")))
    diagnosis.check_pool(_size(settings, "max_total_tokens"), _size(settings, "context_length"))
    return diagnosis
