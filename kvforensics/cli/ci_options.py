"""What a CI job asks of a command: hazards that fail it, JUnit XML, and an exit status."""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from kvforensics.errors import BadInput

if TYPE_CHECKING:
    from kvforensics.analysis.capture import Capture
    from kvforensics.report.checks import Check

_ANY = "any"
_PASSED, _FAILED, _INCONCLUSIVE = 0, 1, 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--fail-on",
        action="append",
        default=[],
        metavar="HAZARD",
        help=f"exit with 1 if this hazard occurred; repeat it, list several with commas, or give '{_ANY}'",
    )
    parser.add_argument("--junit", type=Path, metavar="FILE", help="also write the results as JUnit XML")


def forbidden_hazards(arguments: argparse.Namespace) -> list[str]:
    """A misspelt hazard would never fail, so it is refused."""
    from kvforensics.analysis.views.wording import HAZARDS

    names = [name.strip() for each in arguments.fail_on for name in each.split(",")]
    if unknown := [name for name in names if name not in (*HAZARDS, _ANY)]:
        raise BadInput(f"--fail-on knows no hazard {unknown[0]!r}; give '{_ANY}', or some of: {', '.join(HAZARDS)}")
    return list(HAZARDS if _ANY in names else dict.fromkeys(names))


def conclude(
    arguments: argparse.Namespace, suite: str, results: list["Check"], hazards: list[str], *captures: "Capture"
) -> int:
    """The hazards are those of the last capture."""
    from kvforensics.report import checks, junit
    from kvforensics.report.output import write_private

    on_hazards = checks.of_hazards(captures[-1]._summary, hazards)
    for each in on_hazards:
        if each.state == checks.FAILED:
            print(f"kvforensics: failed by --fail-on: {each.message}", file=sys.stderr)
    if arguments.junit:
        write_private(arguments.junit, junit.render(suite, results + on_hazards), *captures)
    states = {each.state for each in results + on_hazards}
    return _FAILED if checks.FAILED in states else _INCONCLUSIVE if checks.INCONCLUSIVE in states else _PASSED
