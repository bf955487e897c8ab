"""The published leaks of the engines' releases."""

import json
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version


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
    trigger: str = ""  # how a gateway's log shows it, if one can


@dataclass(frozen=True)
class ApplyingLeak:
    leak: Leak
    is_certain: bool  # that its precondition holds

    def describe(self) -> str:
        leak = self.leak
        condition = "" if self.is_certain else f"with {leak.needs}, "
        return (
            f"{condition}{leak.title}\n"
            f"    Shows as {leak.shows_as}. Fixed by {leak.fixed_in}: {leak.remedy}.\n    {leak.source}"
        )


def published_leaks(engine: str, release: Version) -> list[Leak]:
    known = json.loads(Path(__file__).with_name("known_leaks.json").read_text(encoding="utf-8"))
    leaks = [Leak(**leak) for leak in known if leak["engine"] == engine]
    return [leak for leak in leaks if Version(leak.introduced_in) <= release < Version(leak.fixed_in)]
