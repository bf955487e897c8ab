"""Arguments and lines of output that several commands have in common."""

import argparse
import shlex
import signal
from pathlib import Path

BAD_INPUT = 2
OWN_FAULT = 4
EXIT_STATUSES = "Exit status: 0 clean, 1 leak or corrupt, 2 bad input, 3 inconclusive, 4 a fault in kvforensics."


def add_json_argument(parser: argparse._ActionsContainer, what: str = "the results") -> None:
    parser.add_argument("--json", action="store_true", help=f"print {what} as JSON")


def add_engine_arguments(parser: argparse.ArgumentParser) -> None:
    engine = parser.add_mutually_exclusive_group()
    engine.add_argument("--sglang", metavar="VERSION", help="SGLang's version, where its Python is not at hand")
    engine.add_argument("--vllm", metavar="VERSION", help="vLLM's version, where its Python is not at hand")
    parser.add_argument("--flags", default="", help="the server's flags, as one argument: --flags='--enable-lora'")
    parser.add_argument("--log", type=Path, metavar="FILE", help="the server's start-up log")


def add_collector_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="the -o folder of a running `capture` or `collect`")


def stop_signals() -> list[signal.Signals]:
    """Those that end a job, other than Ctrl-C. Under nohup, a hang-up is none."""
    return [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) != signal.SIG_IGN]


def command_of(arguments: argparse.Namespace) -> list[str]:
    """The words after `--`."""
    command: list[str] = arguments.command
    return command[1:] if command[:1] == ["--"] else command


def next_step(*words: object) -> str:
    """The line that suggests what to type next, quoted for a shell."""
    return f"Next: kvforensics {shlex.join(map(str, words))}"
