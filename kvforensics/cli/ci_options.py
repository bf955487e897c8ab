"""--fail-on and --junit, and the exit status of the commands that a CI job runs."""

import argparse
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

from kvforensics.errors import BadInput, warn

if TYPE_CHECKING:
    from kvforensics.analysis.capture import Capture
    from kvforensics.report.checks import Check

_ANY = "any"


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
    from kvforensics.analysis.findings.hazards import HAZARDS

    return forbidden_among(arguments, HAZARDS)


def forbidden_among(arguments: argparse.Namespace, hazards: Collection[str]) -> list[str]:
    """A hazard that the command cannot show would never fail, so it is refused."""
    names = [name.strip() for value in arguments.fail_on for name in value.split(",")]
    if unknown := [name for name in names if name not in (*hazards, _ANY)]:
        raise BadInput(f"--fail-on knows no hazard {unknown[0]!r}; give '{_ANY}', or some of: {', '.join(hazards)}")
    return list(hazards if _ANY in names else dict.fromkeys(names))


def conclude(
    arguments: argparse.Namespace, suite: str, results: list["Check"], hazards: list[str], *captures: "Capture"
) -> int:
    """Adds a check for each forbidden hazard in the last capture, writes the JUnit file, and returns the status."""
    from kvforensics.report import checks, junit
    from kvforensics.report.output import write_private

    analysis = captures[-1].analysis
    has_tenants = any(request.tenant is not None for request in analysis.requests)
    hazard_checks = checks.of_hazards(analysis.summary, hazards, has_tenants)
    for check in hazard_checks:
        if check.state == checks.FAILED:
            warn(f"failed by --fail-on: {check.message}")
    if arguments.junit:
        write_private({arguments.junit: junit.render(suite, results + hazard_checks)}, *captures)
    states = {check.state for check in results + hazard_checks}
    if checks.FAILED in states:
        return 1
    return 3 if checks.INCONCLUSIVE in states else 0
