"""Doctor's result, and the checks that are the same for every engine."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from packaging.version import InvalidVersion, Version

from kvforensics.engines.modes import Mode, Setup, Support
from kvforensics.errors import BadInput


@dataclass(frozen=True)
class Leak:
    """A published leak, from known_leaks.json."""

    title: str
    engine: str
    fixed_in: str
    needs: str  # its precondition, in words
    setting: str  # the same, as the name of a setting
    shows_as: str
    remedy: str
    source: str
    introduced_in: str = "0"

    def describe(self, *, certain: bool) -> str:
        condition = "" if certain else f"with {self.needs}, "
        return (
            f"{condition}{self.title}\n"
            f"    Shows as {self.shows_as}. Fixed by {self.fixed_in}: {self.remedy}.\n    {self.source}"
        )


@dataclass
class Diagnosis:
    leaks: list[str] = field(default_factory=list)
    unobserved: list[str] = field(default_factory=list)
    hazards: list[str] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)

    def check_release(self, engine: str, version: str | None, oldest: str) -> list[Leak]:
        """Returns the leaks that the release has, whatever its settings."""
        if version is None:
            self.unknown.append(f"which published leaks apply: add --{engine} VERSION")
            return []
        try:
            release = Version(version)
        except InvalidVersion:
            raise BadInput(f"{version!r} is not a version; write it like {oldest}") from None
        if release < Version(oldest):
            self.unobserved.append(f"releases before {oldest} are not supported")
        known = json.loads(Path(__file__).with_name("known_leaks.json").read_text(encoding="utf-8"))
        leaks = [Leak(**leak) for leak in known if leak["engine"] == engine]
        return [leak for leak in leaks if Version(leak.introduced_in) <= release < Version(leak.fixed_in)]

    def check_modes(self, table: Iterable[Mode], setup: Setup) -> None:
        for mode in table:
            name = mode.name_in(setup)
            if name and mode.support is Support.NOT_RECORDED:
                self.unobserved.append(f"{name} is not modelled, so nothing would be recorded: {mode.why}")
            elif name and mode.support is Support.NEVER_CLEAN:
                self.unobserved.append(f"with {name}, leaks are found but never ruled out: {mode.why}")

    def add_unknown_backend(self) -> None:
        self.unknown.append("whether the attention backend that the engine picks is read: add --log FILE")

    def check_pool(self, pool_tokens: int, context_length: int) -> None:
        """A size that is not known is 0."""
        if not (pool_tokens and context_length):
            self.unknown.append("whether the pool holds the context length: add --log FILE")
        elif pool_tokens < context_length:
            self.hazards.append(f"the pool holds {pool_tokens:,} tokens, and a request may have {context_length:,}")
