"""Arguments and lines of output that several commands have in common."""

import argparse
import re
import shlex
from pathlib import Path

from kvforensics.errors import BadInput

BAD_INPUT = 2
OWN_FAULT = 4
EXIT_STATUSES = "Exit status: 0 clean, 1 leak or corrupt, 2 bad input, 3 inconclusive, 4 a fault in kvforensics."

_QUOTED_OR_COMMENT = re.compile(r"""("(?:\\.|[^"\\])*"|'[^']*'|\\.)|(?<!\S)#[^\n]*""", re.DOTALL)


def add_json_argument(parser: argparse._ActionsContainer, what: str = "the results") -> None:
    parser.add_argument("--json", action="store_true", help=f"print {what} as JSON")


def add_collector_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="the -o folder of a running `capture` or `collect`")


def command_of(arguments: argparse.Namespace) -> list[str]:
    """The words after `--`."""
    command: list[str] = arguments.command
    return command[1:] if command[:1] == ["--"] else command


def split_flags(flags: str) -> list[str]:
    """A command copied from a script keeps its comments and line continuations."""
    flags = _QUOTED_OR_COMMENT.sub(r"\1", flags)  # shlex would also take a # within a word for a comment
    try:
        return shlex.split(flags.replace("\\\r\n", "").replace("\\\n", ""))
    except ValueError:
        raise BadInput("--flags has a quote that is not closed") from None


def next_step(*words: object) -> str:
    """The line that suggests what to type next, quoted for a shell."""
    return f"Next: kvforensics {shlex.join(map(str, words))}"
