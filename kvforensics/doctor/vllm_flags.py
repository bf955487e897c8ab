"""vLLM's settings, from the flags of `vllm serve`. `model` is among them only if the flags are the whole command."""

import json
import re
from collections.abc import Iterator

from kvforensics.doctor.settings import EngineSettings
from kvforensics.errors import BadInput

_SHORT = {
    "-dcp": "decode_context_parallel_size",
    "-pcp": "prefill_context_parallel_size",
    "-ac": "attention_config",
    "-sc": "speculative_config",
}
_SWITCHES = ("enable_lora", "enable_prefix_caching", "enable_elastic_ep", "use_replayssm")
_SIZES = ("decode_context_parallel_size", "prefill_context_parallel_size", "max_model_len")
_JSON = ("kv_transfer_config", "attention_config", "speculative_config")
_WORDS = (
    *("model", "config", "attention_backend", "mamba_cache_mode"),
    *("kv_cache_dtype", "kv_offloading_size", "kv_offloading_backend"),
)
_READ = (*_SWITCHES, *_SIZES, *_JSON, *_WORDS)
_FLAG = re.compile(r"--?[A-Za-z]")


def _name(flag: str) -> str:
    """vLLM takes underscores for dashes, and any beginning of a name that fits one flag only."""
    if not flag.startswith("--"):
        return _SHORT.get(flag, flag)
    name = flag[2:].replace("-", "_")
    completions = [whole for whole in _READ if whole.startswith(name)]
    return completions[0] if len(completions) == 1 else name


def _size(flag: str, value: str) -> int:
    """vLLM reads 2k as 2,000 and 2K as 2,048. 0 stands for a length that it fits to the pool."""
    if value.lower() in ("auto", "-1"):
        return 0
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+(?=[kmgt]))?)([kmgtKMGT]?)", value.strip())
    if match is None:
        raise BadInput(f"{flag} has {value!r}, which is not a size; write it like 2, 32768, 32k or 32K")
    return int(float(match[1]) * (1024 if match[2].isupper() else 1000) ** " kmgt".index(match[2].lower() or " "))


def _json_object(flag: str, text: str) -> dict[str, object]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        # Not quoted, as a connector's settings may hold a password.
        raise BadInput(f"the value of {flag} is not a JSON object; quote it whole, as in {flag} '{{\"name\": 1}}'")
    return value


def _dotted(name: str, value: object) -> Iterator[tuple[str, str]]:
    """A JSON value under the names that its dotted form has."""
    yield name, "True" if isinstance(value, dict) else str(value)
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _dotted(f"{name}.{key}", inner)


def _settings(flag: str, value: str | None) -> Iterator[tuple[str, str]]:
    head, *keys = flag.split(".")
    name = _name(re.sub(r"^--no[-_]", "--", head))
    if name in _SWITCHES:
        yield name, str(not head.startswith(("--no-", "--no_")))
    elif name not in _READ:
        return
    elif not value:
        raise BadInput(f"{flag} has no value; give the flags as the server gets them")
    elif name in _SIZES:
        yield name, str(_size(flag, value))
    elif keys:
        yield from ((".".join([name, *keys[:depth]]), "True") for depth in range(len(keys)))
        yield from _dotted(".".join([name, *keys]), _json_object(flag, value) if value[0] == "{" else value.strip('"'))
    elif value != "None":
        yield from _dotted(name, _json_object(flag, value) if name in _JSON else value)


def from_flags(words: list[str]) -> EngineSettings:
    setup: EngineSettings = {}
    # The model comes first, unless that is a script, which may set anything.
    if words and ("serve" in words or not (_FLAG.match(words[0]) or words[0].endswith(".py"))):
        setup["model"] = "True"
    for word, following in zip(words, [*words[1:], None], strict=False):
        if _FLAG.match(word):
            flag, equals, value = word.partition("=")
            setup.update(_settings(flag, value if equals else None if _FLAG.match(following or "") else following))
    if "config" in setup:  # the rest is in a file
        setup.pop("model", None)
    return setup
