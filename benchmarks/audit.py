"""How long an audit with the default options takes to find and shrink each published bug, on an unmodified release."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import reporting
from tests.engines.audit import deployments, known_bugs
from tests.engines.isolation import isolated


def measure(name: str, folder: Path) -> list[dict[str, str]]:
    began = time.monotonic()
    _, results = isolated(deployments.known_bug, folder, name)
    total = time.monotonic() - began
    rows = []
    for bug, expected in known_bugs.RELEASES[name].expected.items():
        reproducer = known_bugs.reproducer_of(results, *expected)
        if not reproducer:
            sys.exit(f"the audit did not find {bug}:\n{(folder / 'audit.log').read_text()}")
        rows.append(
            {
                "Bug": bug,
                "Release": " ".join(results["engines"][0].values()),
                "Traffic until the first finding": f"{results['first_finding_seconds']:.0f} s",
                "Whole audit": f"{total:.0f} s",
                "As engine starts": f"{total / results['start_seconds']:.1f}",
                "Requests in the reproducer": f"{reproducer['requests']}, {reproducer['confirmed']}",
            }
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=known_bugs.RELEASES)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="for the audits' folders")
    arguments = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.only or known_bugs.RELEASES:
            folder = Path(arguments.keep or scratch, name).absolute()
            folder.mkdir(parents=True)
            rows += measure(name, folder)
    reporting.print_table(rows)


if __name__ == "__main__":
    main()
