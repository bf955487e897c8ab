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

    def describe(self, *, certain: bool) -> str:
        condition = "" if certain else f"with {self.needs}, "
        return (
            f"{condition}{self.title}\n"
            f"    Shows as {self.shows_as}. Fixed by {self.fixed_in}: {self.remedy}.\n    {self.source}"
        )


def published_leaks(engine: str, release: Version) -> list[Leak]:
    known = json.loads(Path(__file__).with_name("known_leaks.json").read_text(encoding="utf-8"))
    leaks = [Leak(**leak) for leak in known if leak["engine"] == engine]
    return [leak for leak in leaks if Version(leak.introduced_in) <= release < Version(leak.fixed_in)]
