"""`start`, `stop` and `status`: the commands that talk to a running collector."""

import argparse
import contextlib
import json
import time
from pathlib import Path
from typing import Any

from kvforensics.collector.control import ControlClient
from kvforensics.events.settings import RECONNECT_SECONDS

_JOIN_SECONDS = 2.0


def add_folder(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="the -o folder of a running `capture` or `collect`")


def _joined(engines: list[dict[str, Any]]) -> str:
    from kvforensics.analysis.views.wording import counted

    if not engines:
        return "no engine has joined yet; an idle one joins at its next step"
    ranks = " or ranks" * any(each["rank"] is not None for each in engines) * (len(engines) > 1)
    return f"{counted(len(engines), 'engine')}{ranks} {'has' if len(engines) == 1 else 'have'} joined"


class Start:
    """Tell a collector on standby to record."""

    add_arguments = staticmethod(add_folder)

    @staticmethod
    def run(arguments: argparse.Namespace) -> int:
        with contextlib.closing(ControlClient(arguments.folder)) as remote:
            already, deadline = remote.ask("start")["was_recording"], time.monotonic() + _JOIN_SECONDS
            engines, before = remote.ask("status")["engines"], -1
            # At least once, so that a request sent after this command is recorded.
            while not already and (not engines or len(engines) != before) and time.monotonic() < deadline:
                time.sleep(1.5 * RECONNECT_SECONDS)
                engines, before = remote.ask("status")["engines"], len(engines)
        print(f"{'Already recording' if already else 'Recording'}: {_joined(engines)}.")
        print(f"Next: kvforensics stop {arguments.folder}")
        return 0


class Stop:
    """Tell a collector to stop recording and go on standby. The engine serves on."""

    add_arguments = staticmethod(add_folder)

    @staticmethod
    def run(arguments: argparse.Namespace) -> int:
        with contextlib.closing(ControlClient(arguments.folder)) as remote:
            stopped = remote.ask("stop")["was_recording"]
        print("Stopped recording; on standby." if stopped else "Already on standby.")
        print(f"Next: kvforensics analyze {arguments.folder}")
        return 0


class Status:
    """Say whether a collector is recording, which engines it has, and how it keeps up."""

    @staticmethod
    def add_arguments(parser: argparse.ArgumentParser) -> None:
        add_folder(parser)
        parser.add_argument("--json", action="store_true", help="print the same as JSON")

    @staticmethod
    def run(arguments: argparse.Namespace) -> int:
        with contextlib.closing(ControlClient(arguments.folder)) as remote:
            status = remote.ask("status")
        print(json.dumps({"schema": 1, **status}, indent=2) if arguments.json else "\n".join(_lines(status)))
        return 0


def _lines(status: dict[str, Any]) -> list[str]:
    from kvforensics.analysis.views.wording import counted

    lines = [f"Recording: {_joined(status['engines'])}." if status["state"] == "recording" else "On standby."]
    for each in status["engines"]:
        name = " ".join(filter(None, (each["engine"], each["version"])))
        rank = "" if each["rank"] is None else f", rank {each['rank']}"
        lines.append(f"  {name}{rank}, process {each['pid']}: {counted(each['requests'], 'live request')}")
    kept = f" of {status['keep'] / 1e6:,.0f} MB" if status["keep"] else ""
    pinned = f", {status['pinned']} pinned" if status["pinned"] else ""
    return [
        *lines,
        f"Findings  {status['findings']} since the collector started",
        f"Lag       {status['lag_seconds']:.1f} s, {status['backlog_bytes'] / 1e6:,.1f} MB unread",
        f"Disk      {status['bytes'] / 1e6:,.1f} MB{kept} in {counted(status['segments'], 'segment')}{pinned}"
        + ("" if status["writing"] else "; it cannot be written to, so events are checked but not kept"),
    ]
