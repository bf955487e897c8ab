"""From SGLang's version, flags and start-up log to what would go unobserved and which published leaks apply."""

import re

from kvforensics.doctor.diagnosis import Diagnosis
from kvforensics.doctor.setup import Setup, is_on
from kvforensics.engines.sglang import modes

LOG_MARKS = ("server_args=", "max_total_num_tokens=")

_OLDEST = "0.5.19"
_BACKEND_SETTINGS = ("attention_backend", "prefill_attention_backend", "decode_attention_backend")
_ALIASES = {
    "context_len": "context_length",
    "max_total_num_tokens": "max_total_tokens",
    "pipeline_parallel_size": "pp_size",
    "attention_context_parallel_size": "attn_cp_size",
}
_LOGGED = re.compile(r"""\b(\w+)(?:=|['"]:\s*)['"]?([\w.]+)""")


def _from_flags(words: list[str]) -> Setup:
    setup = {}
    for word, following in zip(words, [*words[1:], "--"], strict=False):
        if word.startswith("--"):
            name, _, value = word[2:].partition("=")
            name = name.replace("-", "_")
            setup[_ALIASES.get(name, name)] = value or ("True" if following.startswith("--") else following)
    return setup


def _from_log(log: str) -> Setup:
    lines = [line for line in log.splitlines() if any(mark in line for mark in LOG_MARKS)]
    # The later line has what the engine really chose.
    return {_ALIASES.get(name, name): value for line in lines for name, value in _LOGGED.findall(line)}


def _number(setup: Setup, name: str) -> int:
    """0 where it is not given. SGLang reads 2k as 2,000 and 2Ki as 2,048."""
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)([kKMG]?)(i?)", setup.get(name, ""))
    if match is None:
        return 0
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " KMG".index(match[2].upper() or " "))


def diagnose(version: str | None, flags: list[str], log: str) -> Diagnosis:
    setup, diagnosis = _from_flags(flags) | _from_log(log), Diagnosis()
    for leak in diagnosis.check_release("sglang", version, _OLDEST):
        # Settings that name no model are not the whole command, so what they leave out may yet be on.
        if (certain := is_on(setup, leak.setting)) or "model_path" not in setup:
            diagnosis.leaks.append(leak.described(certain=certain))
    diagnosis.add_unmodelled(modes.unmodelled(lambda name: setup[name] if is_on(setup, name) else None))
    backends = [setup[name] for name in _BACKEND_SETTINGS if is_on(setup, name)]
    unread = [f"{name} attention" for name in dict.fromkeys(backends) if name not in modes.READ_BACKENDS]
    for cause in unread + ["two-batch overlap"] * is_on(setup, "enable_two_batch_overlap"):
        diagnosis.add_gap(cause, "the kernel's own block table")
    if not backends:
        diagnosis.unknown.append("whether the attention backend that the engine picks is read: add --log FILE")
    diagnosis.check_pool(_number(setup, "max_total_tokens"), _number(setup, "context_length"))
    diagnosis.unknown.append("the model's cache: docs/sglang.md lists the kinds that are modelled")
    return diagnosis
