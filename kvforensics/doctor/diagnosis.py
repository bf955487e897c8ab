"""From a version and settings to what would go unobserved and which published leaks apply."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from packaging.version import InvalidVersion, Version

from kvforensics.doctor.setup import Setup, is_on, number
from kvforensics.engines.sglang import modes
from kvforensics.errors import BadInput

_OLDEST_SGLANG = Version("0.5.19")
_BACKEND_SETTINGS = ("attention_backend", "prefill_attention_backend", "decode_attention_backend")


@dataclass
class Diagnosis:
    leaks: list[str] = field(default_factory=list)
    unobserved: list[str] = field(default_factory=list)
    hazards: list[str] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)


def _release(version: str) -> Version:
    try:
        return Version(version)
    except InvalidVersion:
        raise BadInput(f"{version!r} is not a version; write it like 0.5.19") from None


def _leaks(release: Version, setup: Setup) -> list[str]:
    """Settings that name no model are not the whole command, so what they leave out may yet be on."""
    leaks = []
    for leak in json.loads(Path(__file__).with_name("known_leaks.json").read_text(encoding="utf-8")):
        applies = is_on(setup, leak["setting"])
        if release < Version(leak["fixed_in"]) and (applies or "model_path" not in setup):
            template = "{title}\n    Shows as {shows_as}. Fixed by {fixed_in}: {remedy}.\n    {source}"
            leaks.append(("with {needs}, " * (not applies) + template).format(**leak))
    return leaks


def diagnose_sglang(version: str | None, setup: Setup) -> Diagnosis:
    diagnosis = Diagnosis()
    if version is None:
        diagnosis.unknown.append("which published leaks apply: add --sglang VERSION")
    else:
        release = _release(version)
        diagnosis.leaks = _leaks(release, setup)
        if release < _OLDEST_SGLANG:
            diagnosis.unobserved.append(f"releases before {_OLDEST_SGLANG} are not supported")
    unmodelled = modes.unmodelled(lambda name: setup[name] if is_on(setup, name) else None)
    diagnosis.unobserved += [f"{mode} is not modelled, so nothing would be recorded" for mode in unmodelled]
    backends = [setup[name] for name in _BACKEND_SETTINGS if is_on(setup, name)]
    unread = [f"{name} attention" for name in dict.fromkeys(backends) if name not in modes.READ_BACKENDS]
    for what in unread + ["two-batch overlap"] * is_on(setup, "enable_two_batch_overlap"):
        diagnosis.unobserved.append(f"with {what}, the kernel's own block table: leaks are found, but never ruled out")
    if not backends:
        diagnosis.unknown.append("whether the attention backend that the engine picks is read: add --log FILE")
    pool, context = number(setup, "max_total_tokens"), number(setup, "context_length")
    if not (pool and context):
        diagnosis.unknown.append("whether the pool holds the context length: add --log FILE")
    elif pool < context:
        diagnosis.hazards.append(f"the pool holds {pool:,} tokens, and a request may have {context:,}")
    diagnosis.unknown.append("the model's cache: docs/sglang.md lists the kinds that are modelled")
    return diagnosis
