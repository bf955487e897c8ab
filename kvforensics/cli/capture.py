"""Run a command and record every supported engine in it."""

import argparse
import os
import shutil
import signal
from collections.abc import Callable
from pathlib import Path

import kvforensics
from kvforensics.cli import guard_options, guard_watch, recording_options, shared
from kvforensics.errors import BadInput, Fault, warn
from kvforensics.events import stopping
from kvforensics.events.settings import Settings

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_FORWARDED_SIGNALS = {*_STOP_SIGNALS, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
_MAX_BYTES_TO_CHECK = 8_000_000  # checking a larger flight recording would delay its container's exit


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s -o DIR [options] -- COMMAND...\n       %(prog)s --socket-dir DIR -- COMMAND..."
    parser.add_argument("-o", "--output", type=Path, metavar="DIR", help="the new capture's folder")
    parser.add_argument(
        "--socket-dir", type=Path, metavar="DIR", help="without -o: report to the `kvforensics collect` that meets here"
    )
    guard_options.add_arguments(parser)
    recording_options.add_arguments(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="run unchanged")


def _run_command(command: list[str], settings: Settings, supervise: Callable[[], None] = lambda: None) -> int:
    """Run it with our standard streams and signals, and return its status as a shell would.

    `supervise` is called about once a second while it runs.
    """
    from kvforensics.collector import launch

    environment = launch.environment(settings)
    guards = guard_watch.GuardWatch(settings)
    awaited = {*_FORWARDED_SIGNALS, signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    try:
        try:
            # Python ignores these two, and the command would inherit that.
            child = os.posix_spawnp(
                command[0], command, environment, setsigmask=mask, setsigdef=(signal.SIGPIPE, signal.SIGXFSZ)
            )
        except OSError as error:
            raise BadInput(f"cannot run {command[0]}: {error.strerror}; check that it starts by itself") from None
        while not (ended := os.waitpid(child, os.WNOHANG))[0]:
            supervise()
            guards.end_if_refused(child)
            received = signal.sigtimedwait(awaited, 1.0)
            if received and received.si_signo in _STOP_SIGNALS:
                stopping.announce(settings)
            # Ctrl-C comes from the kernel and has reached the command already.
            if received and received.si_signo in _FORWARDED_SIGNALS and not _from_keyboard(received):
                os.kill(child, received.si_signo)
        while signal.sigtimedwait(awaited, 0):
            pass
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    guards.conclude()
    status = os.waitstatus_to_exitcode(ended[1])
    return status if status >= 0 else 128 - status


def _from_keyboard(received: "signal.struct_siginfo") -> bool:
    return received.si_signo in (signal.SIGINT, signal.SIGQUIT) and received.si_code > 0


def _evidence_bytes(folder: Path) -> int:
    from kvforensics.store.listing import evidence_files

    return sum(file.stat().st_size for file in evidence_files(folder))


def _print_verdict(folder: Path) -> None:
    from kvforensics.analysis.views import terminal, wording
    from kvforensics.store import manifest

    summary = kvforensics.open(folder, trace=False).analysis.summary
    lines = [terminal.verdict_line(summary), *wording.unobserved(summary)]
    if (folder / manifest.NAME).exists():
        lines.append(f"note the manifest's SHA-256 elsewhere: {manifest.digest(folder / manifest.NAME)}")
    lines.append(shared.next_step("report", folder, "-o", "postmortem.html"))
    for line in lines:
        warn(line)


def run(arguments: argparse.Namespace) -> int:
    command = shared.command_of(arguments)
    if not command:
        raise BadInput("no command was given; write it after --, as in: kvforensics capture -o DIR -- python serve.py")
    if not shutil.which(command[0]):
        raise BadInput(f"{command[0]} is not a program that can be run; for a script, write: -- python SCRIPT")
    settings = guard_options.apply(arguments, recording_options.settings(arguments))
    if arguments.output is None:
        if arguments.socket_dir is None:
            raise BadInput("give -o DIR for the capture, or --socket-dir DIR to report to `kvforensics collect`")
        if flags := recording_options.given_flags(arguments):
            raise BadInput(f"without -o there is no collector here; give {flags[0]} to `kvforensics collect`")
    guard_options.check_command(arguments, command)
    with guard_watch.taking_notes(settings) as settings:
        return _run_command(command, settings) if arguments.output is None else _record(arguments, command, settings)


def _record(arguments: argparse.Namespace, command: list[str], settings: Settings) -> int:
    from kvforensics.collector.launch import CollectorProcess

    # The arguments stay out of the capture: they can hold prompts and secrets.
    info = {"origin": "capture", "program": Path(command[0]).name}
    collector = CollectorProcess(arguments.output, settings, info, **recording_options.collector_options(arguments))
    try:
        status = _run_command(command, collector.settings, collector.restart_if_dead)
    finally:
        closed = collector.finish()
    # From here on nothing may replace the command's own status.
    try:
        if not arguments.keep or (closed and _evidence_bytes(arguments.output) <= _MAX_BYTES_TO_CHECK):
            _print_verdict(arguments.output)
        elif closed:
            warn(f"the capture is closed. {shared.next_step('analyze', arguments.output)}")
    except (BadInput, Fault) as error:
        warn(str(error))
    except (Exception, KeyboardInterrupt):
        warn(f"recorded but not checked. {shared.next_step('analyze', arguments.output)}")
    return status
