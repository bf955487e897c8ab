"""vLLM's settings, from the flags of `vllm serve`. `model` is among them only if the flags are the whole command."""

import json
import re
from collections.abc import Iterator

from kvforensics.doctor.settings import EngineSettings, scale
from kvforensics.errors import BadInput

_SHORT_FLAGS = {
    "-dcp": "decode_context_parallel_size",
    "-pcp": "prefill_context_parallel_size",
    "-ac": "attention_config",
    "-sc": "speculative_config",
}
_SWITCHES = ("enable_lora", "enable_prefix_caching", "enable_elastic_ep", "use_replayssm")
_SIZES = ("decode_context_parallel_size", "prefill_context_parallel_size", "max_model_len")
_JSON = ("kv_transfer_config", "attention_config", "speculative_config")
_STRINGS = (
    "model",
    "config",
    "attention_backend",
    "mamba_cache_mode",
    "kv_cache_dtype",
    "kv_offloading_size",
    "kv_offloading_backend",
)
_KNOWN = (*_SWITCHES, *_SIZES, *_JSON, *_STRINGS)
_FLAG = re.compile(r"--?[A-Za-z]")


def _setting_name(flag: str) -> str:
    """vLLM accepts underscores for dashes, and any unambiguous prefix of a flag."""
    if not flag.startswith("--"):
        return _SHORT_FLAGS.get(flag, flag)
    name = flag[2:].replace("-", "_")
    completions = [known for known in _KNOWN if known.startswith(name)]
    return completions[0] if len(completions) == 1 else name


def _size(flag: str, value: str) -> int:
    """vLLM reads 2k as 2,000 and 2K as 2,048. 0 stands for a length that it fits to the pool."""
    if value.lower() in ("auto", "-1"):
        return 0
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+(?=[kmgt]))?)([kmgtKMGT]?)", value.strip())
    if match is None:
        raise BadInput(f"{flag} has {value!r}, which is not a size; write it like 2, 32768, 32k or 32K")
    number, unit = match.groups()
    return scale(number, unit, base=1024 if unit.isupper() else 1000)


def _json_object(flag: str, text: str) -> dict[str, object]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        # Not quoted, as a connector's settings may hold a password.
        raise BadInput(f"the value of {flag} is not a JSON object; quote it whole, as in {flag} '{{\"name\": 1}}'")
    return value


def _flatten(name: str, value: object) -> Iterator[tuple[str, str]]:
    """A JSON value as the settings that its dotted form (--a.b=c) would give."""
    yield name, "True" if isinstance(value, dict) else str(value)
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _flatten(f"{name}.{key}", inner)


def _parse_flag(flag: str, value: str | None) -> Iterator[tuple[str, str]]:
    head, *keys = flag.split(".")
    name = _setting_name(re.sub(r"^--no[-_]", "--", head))
    if name in _SWITCHES:
        yield name, str(not head.startswith(("--no-", "--no_")))
    elif name not in _KNOWN:
        return
    elif not value:
        raise BadInput(f"{flag} has no value; give the flags as the server gets them")
    elif name in _SIZES:
        yield name, str(_size(flag, value))
    elif keys:
        yield from ((".".join([name, *keys[:depth]]), "True") for depth in range(len(keys)))
        yield from _flatten(".".join([name, *keys]), _json_object(flag, value) if value[0] == "{" else value.strip('"'))
    elif value != "None":
        yield from _flatten(name, _json_object(flag, value) if name in _JSON else value)


def from_flags(words: list[str]) -> EngineSettings:
    settings: EngineSettings = {}
    # The model comes first, unless that is a script, which may set anything.
    if words and ("serve" in words or not (_FLAG.match(words[0]) or words[0].endswith(".py"))):
        settings["model"] = "True"
    for word, following in zip(words, [*words[1:], None], strict=False):
        if _FLAG.match(word):
            flag, equals, value = word.partition("=")
            next_value = None if _FLAG.match(following or "") else following
            settings.update(_parse_flag(flag, value if equals else next_value))
    if "config" in settings:  # the rest is in a file
        settings.pop("model", None)
    return settings
