"""The entry point. It is the only place where an error becomes a message and an exit status."""

import argparse
import io
import os
import sys
import traceback
from importlib import import_module

import kvforensics
from kvforensics.cli.shared import BAD_INPUT, OWN_FAULT
from kvforensics.errors import BadInput, Fault, cause_of, warn
from kvforensics.store import atomic_files

INTERRUPTED = 130
PIPE_CLOSED = 141
# Modules of this package, in the order of --help.
COMMANDS = (
    "capture",
    "collect",
    "start",
    "stop",
    "status",
    "snapshot",
    "import_",
    "analyze",
    "explain",
    "tenants",
    "scope",
    "first_hour",
    "audit",
    "audit_api",
    "compare",
    "lab",
    "report",
    "export",
    "verify",
    "doctor",
    "demo",
)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="kvforensics",
        description="Find, attribute and explain KV-cache leaks in LLM serving.",
        epilog="New here? Try: kvforensics demo --recorded",
    )
    parser.add_argument("--version", action="version", version=f"kvforensics {kvforensics.__version__}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = import_module(f"kvforensics.cli.{name}")
        command = commands.add_parser(
            name.removesuffix("_").replace("_", "-"), help=module.__doc__, description=module.__doc__
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def _discard_output() -> None:
    """Otherwise Python flushes standard output again as it exits, fails, and changes the exit status."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def main(argv: list[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status: int = arguments.run(arguments)
        sys.stdout.flush()
        return status
    except (BadInput, Fault) as error:
        warn(str(error))
        return BAD_INPUT if isinstance(error, BadInput) else OWN_FAULT
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        _discard_output()
        return PIPE_CLOSED
    except Exception as error:
        if atomic_files.errno_of(error) in atomic_files.NO_ROOM:
            warn(str(atomic_files.cannot_write(getattr(error, "filename", None) or "the output", error)))
            try:
                sys.stdout.flush()
            except OSError:
                _discard_output()
            return BAD_INPUT
        # Python's own status would be 1, which means a leak.
        traceback.print_tb(error.__traceback__)
        print(
            f"kvforensics: failed ({cause_of(error)}); if the cause is not on your side, report the lines above",
            file=sys.stderr,
        )
        return OWN_FAULT
