"""Unmodified releases with a published bug, and what an audit with the default options must report of each."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tests.engines.audit import models, modes
from tests.engines.audit.launches import VLLM_ADAPTERS, Launch, sglang_server, sglang_sides, vllm_server
from tests.engines.vllm import engine as vllm

_OLD_SGLANG = "0.5.19"


class KnownBugs(NamedTuple):
    engine: str
    launch: Callable[[Path], Launch]
    # By the bug's name: its reproducer's cause, and the field that the cache key leaves out.
    expected: dict[str, tuple[str, str]]


def incident(folder, release=_OLD_SGLANG):
    """Prefill's pool is smaller than the context."""
    return sglang_sides(folder, release, models.sglang_text(), prefill_pools=[256], decode_pool=512)


def two_prefills(folder, release=_OLD_SGLANG):
    return sglang_sides(folder, release, models.sglang_text(), prefill_pools=[768, 768])


RELEASES = {
    "incident": KnownBugs("sglang", incident, {"the GLM-5.3 incident": ("unfilled-page", "")}),
    "late-write": KnownBugs("sglang", two_prefills, {"the late write": ("late-write", "")}),
    "scores": KnownBugs(
        "sglang",
        lambda _: sglang_server(_OLD_SGLANG, models.sglang_text()),
        {"sglang#27472": ("cache-key", "query_embed_overrides")},
    ),
    "adapters": KnownBugs(
        "vllm",
        lambda _: vllm_server(vllm.OLD, models.vllm_text(), **VLLM_ADAPTERS),
        {"vllm#30931": ("cache-key", "adapter's weights"), "vllm#44701": ("cache-key", "adapter's name")},
    ),
    "images": KnownBugs(
        "vllm", lambda _: modes.vllm_images(vllm.NEW), {"vllm#55547": ("cache-key", "image under one id")}
    ),
    "lmcache": KnownBugs("vllm", lambda _: modes.vllm_lmcache(vllm.OLD), {"vllm#44250": ("cache-key", "adapter")}),
}


def reproducer_of(results, cause, field):
    """None if the audit wrote none for that bug."""
    matches = (each for each in results["reproducers"] if each["cause"] == cause)
    return next((each for each in matches if (each["field"] or "").partition(":")[0] == field), None)
