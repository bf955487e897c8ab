"""vLLM's settings, from its start-up log, under the names that its flags give them."""

import re

from kvforensics.doctor.settings import EngineSettings

_ARGUMENTS = "non-default args: "
_ENGINE = "Initializing a V1 LLM engine"
_POOL = " KV cache size: "
LOG_MARKS = (_ARGUMENTS, _ENGINE, _POOL)

_COLOUR = re.compile(r"(?:\x1b|\\u001b)\[[\d;]*m")
_VERSION = re.compile(r"(?:LLM engine \(v|vLLM (?:API )?server version |█ +version )(\d[\w.+]*)")
# Values are Python's reprs of dictionaries, dataclasses and enums, so only their first word is read.
_LOGGED = re.compile(r"\b(\w+)(?:=|': )'?([\w.{]+)")
_NESTED = {
    "kv_connector": "kv_transfer_config.kv_connector",
    "kv_role": "kv_transfer_config.kv_role",
    "hisparse_config": "attention_config.hisparse_config",
}
_CHOSEN = {
    "architecture": r"Resolved architecture: (\w+)",
    "model_path": r"(?:'model(?:_tag)?': |with config: model=)'([^']+)'",
    "speculative_config.method": r"speculative_config(?:=|': )[^\n]*?method(?:=|': )'(\w+)'",
    "kv_transfer_config.kv_connector": r"Creating v1 connector with name: (\w+)",
}
_SIZES = {
    "pool": _POOL + r"(\d[\d,]{0,24}) tokens",
    "max_model_len": r"(?:Using max model len|Maximum concurrency for) (\d[\d,]{0,24})",
}
# 0.29 has a sentence for the backend, and 0.35 a table.
_BACKEND = re.compile(
    r"Using (\w+) attention backend|Using AttentionBackendEnum\.(\w+) backend|attention +\| +\d+ +\| +(\w+)"
    r"|\[rocm\.py:\d+\] (?:Using|Found incompatible .* Overriding with) ([A-Z_]+) (?:backend|out of)"
)
_CONNECTOR = re.compile(r"\bkv_connector(?:=|': )'(\w+)'")
_ROCM = re.compile(r"\[rocm\w*\.py:\d+\]|\(v[\w.]+\+[\w.]*rocm")


def _last_start(log: str) -> str:
    """A log that is appended to holds earlier runs too, perhaps of another release."""
    _, mark, rest = log.rpartition(_ARGUMENTS)
    return mark + rest


def _arguments(line: str) -> EngineSettings:
    # The first value of a name wins: a connector is logged before those that it wraps.
    return {_NESTED.get(name, name): value for name, value in reversed(_LOGGED.findall(line))}


def from_log(log: str) -> EngineSettings:
    start = _last_start(_COLOUR.sub("", log))
    settings: EngineSettings = {}
    for mark in (_ENGINE, _ARGUMENTS):
        settings |= _arguments(start.partition(mark)[2].partition("\n")[0])
    # `model` marks the settings as complete (see `vllm_flags`), which only the line of arguments can show.
    settings.pop("model", None)
    if _ARGUMENTS in start:
        settings["model"] = "True"
    for name, pattern in _CHOSEN.items():
        # The first match is the served model, or the outermost connector.
        if match := re.search(pattern, start):
            settings[name] = match[1]
    for name, pattern in _SIZES.items():
        if sizes := re.findall(pattern, start):
            settings[name] = sizes[-1].replace(",", "")
    # A connector may wrap others.
    for index, name in enumerate(_CONNECTOR.findall(start)):
        settings[f"kv_transfer_config.{index}.kv_connector"] = name
    if backends := ["".join(names) for names in _BACKEND.findall(start)]:
        settings["chosen_backends"] = " ".join(backends)
    if _ROCM.search(start):
        settings["rocm"] = "True"
    return settings


def logged_version(log: str) -> str | None:
    versions = _VERSION.findall(_COLOUR.sub("", log))
    return versions[-1] if versions else None
