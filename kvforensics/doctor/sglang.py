"""From SGLang's version, flags and start-up log to what would go unobserved and which published leaks apply."""

import re

from kvforensics.doctor.diagnosis import Diagnosis
from kvforensics.doctor.settings import EngineSettings, is_on, scale
from kvforensics.engines.modes import Setup
from kvforensics.engines.sglang import modes

LOG_MARKS = ("server_args=", "max_total_num_tokens=")

_OLDEST = "0.5.19"
_ALIASES = {
    "context_len": "context_length",
    "max_total_num_tokens": "max_total_tokens",
    "pipeline_parallel_size": "pp_size",
    "tensor_parallel_size": "tp_size",
    "tp": "tp_size",
    "attention_context_parallel_size": "attn_cp_size",
    "decode_context_parallel_size": "dcp_size",
    "enable_prefill_context_parallel": "enable_prefill_cp",
    "enable_dsa_prefill_context_parallel": "enable_prefill_cp",
    "enable_nsa_prefill_context_parallel": "enable_prefill_cp",
}
_LOGGED = re.compile(r"""\b(\w+)(?:=|['"]:\s*)['"]?([\w.]+)""")
_PREFILL_GRAPH = re.compile(r"""['"]prefill['"]:\s*\{[^{}]*['"]backend['"]:\s*['"](\w+)""")


def _from_flags(words: list[str]) -> EngineSettings:
    settings = {}
    for word, following in zip(words, [*words[1:], "--"], strict=False):
        if word.startswith("--"):
            name, _, value = word[2:].partition("=")
            name = name.replace("-", "_")
            settings[_ALIASES.get(name, name)] = value or ("True" if following.startswith("--") else following)
    return settings


def _from_log(log: str) -> EngineSettings:
    lines = [line for line in log.splitlines() if any(mark in line for mark in LOG_MARKS)]
    # The later line has what the engine really chose.
    return {_ALIASES.get(name, name): value for line in lines for name, value in _LOGGED.findall(line)}


def _size(settings: EngineSettings, name: str) -> int:
    """0 where it is not given. SGLang reads 2k as 2,000 and 2Ki as 2,048."""
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)([kKMG]?)(i?)", settings.get(name, ""))
    if match is None:
        return 0
    number, unit, binary = match.groups()
    return scale(number, unit, base=1024 if binary else 1000)


def _check_rewritten_flags(settings: EngineSettings, logged: EngineSettings, diagnosis: Diagnosis) -> None:
    """Flags that SGLang rewrites once it has read the models. Only its log has the result."""
    if is_on(settings, "enable_prefill_cp") and "attn_cp_size" not in logged and _size(settings, "tp_size") != 1:
        settings["attn_cp_size"] = "as the model decides"
    may_be_frozen = settings.get("speculative_algorithm", "").upper() in ("EAGLE", "NEXTN")
    if may_be_frozen and is_on(settings, "speculative_draft_model_path") and "speculative_algorithm" not in logged:
        diagnosis.unknown.append(
            "whether the draft model is a Gemma 4 assistant, which runs as FROZEN_KV_MTP and is not modelled: "
            "add --log FILE"
        )


def _has_full_prefill_graphs(settings: EngineSettings, flags: list[str], log: str) -> bool:
    if chosen := _PREFILL_GRAPH.search(log) or _PREFILL_GRAPH.search(" ".join(flags)):
        return chosen[1] == "full"
    return settings.get("cuda_graph_backend_prefill") == "full"


def diagnose(version: str | None, flags: list[str], log: str) -> Diagnosis:
    logged = _from_log(log)
    settings = _from_flags(flags) | logged
    settings["radix_cache"] = str(not is_on(settings, "disable_radix_cache"))
    diagnosis = Diagnosis()
    _check_rewritten_flags(settings, logged, diagnosis)
    for leak in diagnosis.check_release("sglang", version, _OLDEST):
        # Without a model path this is only part of the command, and the rest may turn the setting on.
        certain = is_on(settings, leak.setting)
        if certain or "model_path" not in settings:
            diagnosis.leaks.append(leak.describe(certain=certain))
    if _has_full_prefill_graphs(settings, flags, log):
        settings["cuda_graph_backend_prefill"] = "full"
    setup = Setup(lambda name: settings[name] if is_on(settings, name) else None, release=version)
    diagnosis.check_modes(modes.MODES, setup)
    if not modes.backends(setup):
        diagnosis.add_unknown_backend()
    if is_on(settings, "radix_cache_backend"):
        diagnosis.unknown.append("whether --radix-cache-backend builds a prefix cache that is modelled")
    diagnosis.check_pool(_size(settings, "max_total_tokens"), _size(settings, "context_length"))
    diagnosis.unknown.append("the model's cache: docs/sglang.md lists the kinds that are modelled")
    return diagnosis
