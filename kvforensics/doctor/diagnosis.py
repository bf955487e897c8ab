"""What doctor has to say, and the part of it that is the same for every engine."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from packaging.version import InvalidVersion, Version

from kvforensics.errors import BadInput


@dataclass(frozen=True)
class Leak:
    title: str
    engine: str
    fixed_in: str
    needs: str
    setting: str
    shows_as: str
    remedy: str
    source: str
    introduced_in: str = "0"

    def described(self, *, certain: bool) -> str:
        return (
            f"{'' if certain else f'with {self.needs}, '}{self.title}\n"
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

    def add_unmodelled(self, modes: list[str]) -> None:
        self.unobserved += [f"{mode} is not modelled, so nothing would be recorded" for mode in modes]

    def add_gap(self, cause: str, unseen: str) -> None:
        self.unobserved.append(f"with {cause}, {unseen}: leaks are found, but never ruled out")

    def check_pool(self, pool: int, context: int) -> None:
        """A size that is not known is 0."""
        if not (pool and context):
            self.unknown.append("whether the pool holds the context length: add --log FILE")
        elif pool < context:
            self.hazards.append(f"the pool holds {pool:,} tokens, and a request may have {context:,}")
