"""vLLM's settings, from the flags of `vllm serve`. `model` is among them only if the flags are the whole command."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

from kvforensics.doctor import known_names
from kvforensics.doctor.command_line import CommandLine, is_flag, json_object, read_flags
from kvforensics.doctor.model_config import merge
from kvforensics.doctor.settings import scale
from kvforensics.errors import BadInput

_SIZES = ("decode_context_parallel_size", "prefill_context_parallel_size", "max_model_len")
_JSON = ("kv_transfer_config", "attention_config", "speculative_config", "hf_overrides")
_STRINGS = ("model", "config", "attention_backend", "mamba_cache_mode", "kv_cache_dtype", "kv_offloading_backend")


def _size(flag: str, value: str) -> int:
    """vLLM reads 2k as 2,000 and 2K as 2,048. 0 stands for a length that it fits to the pool."""
    if value.lower() in ("auto", "-1"):
        return 0
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+(?=[kmgt]))?)([kmgtKMGT]?)", value.strip())
    if match is None:
        raise BadInput(f"{flag} has {value!r}, which is not a size; write it like 2, 32768, 32k or 32K")
    number, unit = match.groups()
    return scale(number, unit, base=1024 if unit.isupper() else 1000)


def _flatten(name: str, value: object) -> Iterator[tuple[str, str]]:
    """A JSON value as the settings that its dotted form (--a.b=c) would give. A list's keys are its indices."""
    if isinstance(value, list):
        value = dict(enumerate(value))
    yield name, "True" if isinstance(value, dict) else str(value)
    for key, inner in value.items() if isinstance(value, dict) else ():
        yield from _flatten(f"{name}.{key}", inner)


def _nested(keys: list[str], text: str) -> Any:
    value: Any = text
    with contextlib.suppress(ValueError, RecursionError):
        value = json.loads(text)
    for key in reversed(keys):
        value = {key.removesuffix("+"): value}
    return value


def _value(flag: str, name: str, text: str | None) -> Any:
    keys = flag.split(".")[1:]
    if not text:
        if keys or name in (*_SIZES, *_JSON, *_STRINGS):
            raise BadInput(f"{flag} has no value; give the flags as the server gets them")
        return True
    if name in _SIZES:
        return _size(flag, text)
    if name in _JSON and not keys and text != "None":
        return json_object(flag, text)
    return _nested(keys, text) if keys or text.startswith("{") else text


def _positional_model(words: list[str]) -> str | None:
    """The first word, or one that follows another flag's value. A script, which may set anything, is no model."""
    arguments = words[words.index("serve") + 1 :] if "serve" in words else words
    for previous, word in zip(["", *arguments], arguments, strict=False):
        if not is_flag(word) and ("=" in previous or not is_flag(previous)):
            is_model = not word.endswith(".py") and ("serve" in words or not previous)
            return word if is_model else None
    return None


def from_flags(words: list[str]) -> CommandLine:
    command = CommandLine()
    values: dict[str, Any] = {}
    dotted: dict[str, Any] = {}
    for flag, text in read_flags(words, command):
        head = re.sub(r"^-O.*", "--optimization-level", flag.partition(".")[0])
        positive = re.sub(r"^--no[-_]", "--", head)
        name = known_names.setting_of("vllm", positive)
        if name is None:
            command.unknown_flags.append(head)
        elif positive != head:
            values[name] = False
        elif "." in flag:
            dotted = merge(dotted, {name: _value(flag, name, text)})
        else:
            values[name] = _value(flag, name, text)
    values |= dotted  # vLLM joins a flag's dotted forms, and appends them as one more JSON value
    if not any(word.partition("=")[0] == "--model" for word in words) and (model := _positional_model(words)):
        values["model"] = model
    elif "serve" in words:
        values.setdefault("model", True)
    if isinstance(values.get("hf_overrides"), dict):
        command.config_overrides = values["hf_overrides"]
    command.settings = dict(setting for name, value in values.items() for setting in _flatten(name, value))
    if "model" in values:
        command.settings["model_path"] = str(values["model"])
    if "config" in values:  # the rest is in a file that could not be read
        command.settings.pop("model", None)
    return command
