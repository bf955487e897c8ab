"""Plant a stale block table in a real engine, catch the leak, and stop it with the guard."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--recorded", action="store_true", help="show a recorded run; needs no torch and no network")
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("captures/demo-run"), metavar="DIR", help="default: %(default)s"
    )


def run(arguments: argparse.Namespace) -> int:
    from kvforensics.demo.show import show

    show(arguments.output, arguments.recorded)
    return 0
