"""A row of the table of modes. Each adapter's `modes.py` has its engine's rows, and imports no engine.

An adapter describes a `Setup` from the objects that the engine has built, and `doctor` predicts one from flags and a
model's config. Both then ask the same rows, and the manual's support tables are printed from them.
"""

import enum
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

from packaging.version import InvalidVersion, Version


class Support(enum.Enum):
    VERIFIED = "verified"
    NEVER_CLEAN = "never clean"  # leaks are found, but not ruled out
    NOT_RECORDED = "not recorded"  # the adapter refuses, and the engine serves as usual


class Trait(enum.Enum):
    """How a model uses its cache."""

    WINDOW = "a sliding window"
    LATENT = "latent attention"
    SPARSE = "sparse attention with an indexer"
    POOLED = "a cache that pools tokens"
    POOLED_INDEXER = "an indexer that pools tokens"
    RECURRENT = "recurrent state"
    OTHER_STATE = "recurrent state that is not a gated delta net's or Mamba 2's"
    NO_ATTENTION = "no attention layer"
    CHUNKED_LOCAL = "chunked local attention"
    SHARED_KV = "layers that read another layer's KV"
    MEDIA = "images, audio or video"
    ENCODER_DECODER = "cross attention"
    DIFFUSION = "diffusion"
    PREFIX_LM = "a prefix that attends in both directions"


@dataclass(frozen=True)
class Setup:
    setting: Callable[[str], Any]  # by the engine's own name for it; falsy for what is off
    traits: Collection[Trait] = ()
    release: str | None = None

    def on(self, *names: str) -> bool:
        return any(self.setting(name) for name in names)

    def value(self, name: str) -> str:
        return str(self.setting(name) or "")

    def values(self, name: str) -> list[str]:
        """For a setting that is a list, such as the backends in use."""
        return list(self.setting(name) or ())

    def parallel(self, *sizes: str) -> bool:
        return any(self.value(name) not in ("", "0", "1") for name in sizes)

    def has(self, *traits: Trait) -> bool:
        return all(trait in self.traits for trait in traits)

    def older_than(self, release: str) -> bool:
        try:
            return self.release is not None and Version(self.release).release < Version(release).release
        except InvalidVersion:  # a build from source, which may be of any age
            return True


@dataclass(frozen=True)
class Mode:
    name: str  # completes "vLLM runs with ..."
    support: Support
    # Whether a set-up has it, or which kinds, such as backends. None if only a request or a class shows it.
    when: Callable[[Setup], bool | list[str]] | None = None
    why: str = ""  # for a mode that is not verified
    run: str = ""  # how it was tested, and with which stand-ins
    tests: tuple[str, ...] = ()  # under tests/engines/ENGINE

    def name_in(self, setup: Setup) -> str | None:
        """None if the set-up does not have this mode."""
        found = self.when is not None and self.when(setup)
        if not found:
            return None
        return self.name if found is True else f"{self.name} ({', '.join(dict.fromkeys(found))})"


def refused(table: Iterable[Mode], setup: Setup) -> list[str]:
    """The names of the set-up's modes whose use of the cache would be mistaken for faults."""
    names = (mode.name_in(setup) for mode in table if mode.support is Support.NOT_RECORDED)
    return [name for name in names if name]
