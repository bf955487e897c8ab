"""The arguments that ask for exposed text, for each command that can show it."""

import argparse
from pathlib import Path

from kvforensics.errors import BadInput


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--reveal", action="store_true", help="show the exposed text; needs --model")
    parser.add_argument("--model", metavar="MODEL", help="the model that was served: a folder, or its name on the hub")
    parser.add_argument("--case", type=Path, metavar="DIR", help="where each reveal is logged (default: case)")


def model_and_case(arguments: argparse.Namespace) -> tuple[str | None, Path]:
    """The model, which is None unless text was asked for, and the folder in which reveals are logged."""
    if not arguments.reveal and (arguments.model or arguments.case):
        raise BadInput("--model and --case are for showing the exposed text; add --reveal, or leave them out")
    if arguments.reveal and not arguments.model:
        raise BadInput("--reveal needs the model that was served; add --model with its folder or its name on the hub")
    return arguments.model or None, arguments.case or Path("case")
