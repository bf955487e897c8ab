"""Drive an engine with made-up tenants' traffic, and say whether it keeps them apart."""

import argparse
import contextlib
import json
import math
import secrets
import shutil
import signal
import time
from pathlib import Path
from typing import TYPE_CHECKING

from kvforensics.cli import ci_options, shared
from kvforensics.errors import BadInput, warn

if TYPE_CHECKING:
    from kvforensics.audit.deployment import ServerAddresses
    from kvforensics.audit.options import AuditOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] -- COMMAND...\n       %(prog)s [options] --url URL --captures DIR..."
    add = parser.add_argument
    add("-o", "--output", type=Path, metavar="DIR", help="a new folder for the results (default: audit-DATE-TIME)")
    add("--url", help="the server or router (default: 127.0.0.1, at the command's --port)")
    add("--prefill", action="append", default=[], metavar="URL", help="a prefill server; may be repeated")
    add("--decode", action="append", default=[], metavar="URL", help="a decode server; may be repeated")
    add("--captures", nargs="+", type=Path, default=[], metavar="DIR", help="those of a deployment that is running")
    add("--flags", action="append", default=[], help="with --captures, a server's flags: --flags='--page-size 16'")
    add("--model", metavar="NAME", help="where the server lists several")
    add("--seconds", type=float, default=300, metavar="S", help="of traffic, at most (default: %(default)g)")
    add("--requests", type=int, default=20_000, metavar="N", help="at most (default: %(default)d)")
    add("--seed", type=int, metavar="N", help="of the traffic (default: 0, or with --captures a new one)")
    add("--require", action="append", default=[], metavar="SCENARIO", help="be inconclusive unless it occurs, too")
    add("--skip", action="append", default=[], metavar="SCENARIO", help="do not aim at it")
    add("--start-seconds", type=float, default=1800, metavar="S", help="to wait for the engine (default: %(default)g)")
    add(
        "--shrink-seconds",
        type=float,
        default=120,
        metavar="S",
        help="of further traffic to shrink a failure; with 0 the engine is not restarted either (default: %(default)g)",
    )
    add("--restarts", type=int, default=3, metavar="N", help="of an engine that stops (default: %(default)d)")
    add("--keep-going", action="store_true", help="after a wrong cache hit, which does not damage the engine")
    add("--replay", type=Path, metavar="FILE", help="send a reproducer's requests, and no others")
    shared.add_json_argument(parser)
    ci_options.add_arguments(parser)
    add("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="one server, or a script that starts several")
    parser.epilog = f"An API key is read from KVFORENSICS_API_KEY. {shared.EXIT_STATUSES}"


def _addresses(arguments: argparse.Namespace, command: list[str]) -> "ServerAddresses":
    from kvforensics.audit import flags
    from kvforensics.audit.deployment import ServerAddresses
    from kvforensics.audit.http_client import ServerAddress

    if bool(arguments.prefill) != bool(arguments.decode) or (arguments.url and arguments.prefill):
        raise BadInput("give --url for a server or router, or else both --prefill and --decode")
    if arguments.prefill:
        return ServerAddresses(
            list(map(ServerAddress.parse, arguments.decode)), list(map(ServerAddress.parse, arguments.prefill))
        )
    if arguments.url:
        return ServerAddresses([ServerAddress.parse(arguments.url)], [])
    if (port := flags.port(command)) is None:
        raise BadInput("it is not clear where the engine listens; give --url, or --prefill and --decode")
    return ServerAddresses([ServerAddress.parse(f"127.0.0.1:{port}")], [])


def _scenarios(flag: str, given: list[str]) -> set[str]:
    from kvforensics.audit.scenarios import NAMES

    names = {name.strip() for listed in given for name in listed.split(",")}
    if unknown := names.difference(NAMES):
        raise BadInput(f"{flag} knows no scenario {min(unknown)!r}; the scenarios are: {', '.join(NAMES)}")
    return names


def _options(arguments: argparse.Namespace) -> "AuditOptions":
    from kvforensics.audit.options import AuditOptions
    from kvforensics.doctor.command_line import split_flags
    from kvforensics.store import folder

    command = shared.command_of(arguments)
    if bool(command) == bool(arguments.captures):
        raise BadInput(
            "give either the engine's command after --, or --captures and the address of one that is running"
        )
    if command and not shutil.which(command[0]):
        raise BadInput(f"{command[0]} is not a program that can be run; for a script, write: -- bash SCRIPT")
    if command and arguments.flags:
        raise BadInput("--flags goes with --captures; a command's own flags are read from its processes")
    for name in ("seconds", "requests", "start_seconds", "shrink_seconds", "restarts"):
        least = 0 if name in ("shrink_seconds", "restarts") else 1
        if not least <= getattr(arguments, name) < math.inf:
            raise BadInput(f"--{name.replace('_', '-')} must be at least {least}, and finite")
    required = _scenarios("--require", arguments.require)
    skipped = _scenarios("--skip", arguments.skip)
    if both := required & skipped:
        raise BadInput(f"{min(both)} is both required and skipped; choose one")
    if arguments.replay and required | skipped:
        raise BadInput("a replay runs no scenario; leave out --require and --skip")
    seed = arguments.seed
    if seed is None:
        # A running engine may still have an earlier audit's prompts in its cache.
        seed = 0 if command else secrets.randbelow(10**6)
    return AuditOptions(
        output=arguments.output or Path(time.strftime("audit-%Y%m%d-%H%M%S")),
        flags=list(map(split_flags, arguments.flags)),
        addresses=_addresses(arguments, command),
        command=command,
        captures=list(dict.fromkeys(found for path in arguments.captures for found in folder.find_captures(path))),
        model=arguments.model,
        seed=seed,
        seconds=arguments.seconds,
        max_requests=arguments.requests,
        start_seconds=arguments.start_seconds,
        shrink_seconds=arguments.shrink_seconds,
        restarts=arguments.restarts,
        keep_going=arguments.keep_going,
        required=required,
        skipped=skipped,
    )


def run(arguments: argparse.Namespace) -> int:
    from kvforensics.analysis.capture import Capture
    from kvforensics.analysis.redaction import destination
    from kvforensics.audit import http_client, rendering, reproducer, runner
    from kvforensics.store import atomic_files, folder

    forbidden = ci_options.forbidden_hazards(arguments)
    options = _options(arguments)
    saved = arguments.replay and reproducer.load(arguments.replay)
    http_client.api_key()  # a bad one is reported before the engine starts
    destination.require_empty_folder(options.output, options.captures)
    folder.create(options.output)
    # The engine has a session of its own, so we must stop it when a job is cancelled.
    for number in shared.stop_signals():
        signal.signal(number, signal.default_int_handler)
    try:
        result, analysis = runner.replay(saved, options) if saved else runner.audit(options)
    except BadInput:
        with contextlib.suppress(OSError):
            options.output.rmdir()
        raise
    except KeyboardInterrupt:
        warn(f"stopped with no verdict; what was recorded is in {options.output if options.command else 'its capture'}")
        raise
    as_json = json.dumps(result.to_dict())
    files = {"audit.json": as_json + "\n", "audit.md": rendering.as_markdown(result)}
    try:
        atomic_files.write({options.output / name: text.encode() for name, text in files.items()})
    finally:
        # The result took minutes, so it is shown even if there is no room for it.
        print(as_json if arguments.json else rendering.as_text(result, options.output), flush=True)
    failures = rendering.hazard_failures(result, forbidden)
    for failure in failures:
        warn(f"failed by --fail-on: {failure.message}")
    status = ci_options.conclude(
        arguments, "audit", rendering.as_checks(result) + failures, forbidden, Capture(analysis)
    )
    if result.interrupted and status != 1:
        raise KeyboardInterrupt
    return status
