"""The only place where an error becomes a message and an exit status."""

import argparse
import io
import os
import sys
import traceback
from typing import Any

import kvforensics
from kvforensics.cli import (
    analyze,
    audit,
    capture,
    collect,
    compare,
    control,
    demo,
    doctor,
    explain,
    export,
    import_,
    lab,
    report,
    scope,
    snapshot,
    tenants,
    verify,
)
from kvforensics.errors import BadInput, Fault, cause_of, warn
from kvforensics.store import atomic_files

BAD_INPUT, OWN_FAULT, INTERRUPTED, PIPE_CLOSED = 2, 4, 130, 141


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="kvforensics",
        description="Find, attribute and explain KV-cache leaks in LLM serving.",
        epilog="New here? Try: kvforensics demo --recorded",
    )
    parser.add_argument("--version", action="version", version=f"kvforensics {kvforensics.__version__}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    modules: dict[str, Any] = {
        "capture": capture,
        "collect": collect,
        "start": control.Start,
        "stop": control.Stop,
        "status": control.Status,
        "snapshot": snapshot,
        "import": import_,
        "analyze": analyze,
        "explain": explain,
        "tenants": tenants,
        "scope": scope,
        "audit": audit,
        "compare": compare,
        "lab": lab,
        "report": report,
        "export": export,
        "verify": verify,
        "doctor": doctor,
        "demo": demo,
    }
    for name, module in modules.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def _discard_output() -> None:
    """Or Python would try to flush it again as it exits, and change the exit status."""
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
