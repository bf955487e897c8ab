"""Say whether a collector is recording, which engines it has, and how it keeps up."""

import argparse
import contextlib
import json
from collections.abc import Iterator
from typing import Any

from kvforensics.cli import shared
from kvforensics.collector.control import ControlClient
from kvforensics.text import counted


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_collector_argument(parser)
    shared.add_json_argument(parser, "the same")


def run(arguments: argparse.Namespace) -> int:
    with contextlib.closing(ControlClient(arguments.folder)) as collector:
        status = collector.ask("status")
    print(json.dumps({"schema": 1, **status}, indent=2) if arguments.json else "\n".join(_lines(status)))
    return 0


def describe_engines(engines: list[dict[str, Any]]) -> str:
    if not engines:
        return "no engine has joined yet; an idle one joins at its next step"
    if len(engines) == 1:
        return "1 engine has joined"
    or_ranks = " or ranks" if any(engine["rank"] is not None for engine in engines) else ""
    return f"{len(engines):,} engines{or_ranks} have joined"


def _guard_lines(guard: dict[str, Any]) -> Iterator[str]:
    active = [f"{policy} in {counted(count, 'engine')}" for policy, count in guard["guards"].items() if count]
    stopped = sum(guard["stopped_requests"].values())
    unchecked = sum(guard["unchecked_tokens"].values())
    if guard["is_missing"]:
        active.append("an engine could NOT be guarded")
    if active or stopped or unchecked or any(guard["findings"].values()):
        counts = f"{counted(stopped, 'request')} stopped, {counted(unchecked, 'token')} unchecked"
        yield f"Guard     {', '.join(active) or 'none is connected'}; {counts}"
        yield "          findings: {contained} contained, {delivered} delivered".format(**guard["findings"])


def _lines(status: dict[str, Any]) -> Iterator[str]:
    yield f"Recording: {describe_engines(status['engines'])}." if status["state"] == "recording" else "On standby."
    for engine in status["engines"]:
        name = " ".join(filter(None, (engine["engine"], engine["version"])))
        rank = "" if engine["rank"] is None else f", rank {engine['rank']}"
        yield f"  {name}{rank}, process {engine['pid']}: {counted(engine['requests'], 'live request')}"
    yield f"Findings  {status['findings']} since the collector started"
    yield from _guard_lines(status["guard"])
    yield f"Lag       {status['lag_seconds']:.1f} s, {status['backlog_bytes'] / 1e6:,.1f} MB unread"
    limit = f" of {status['keep'] / 1e6:,.0f} MB" if status["keep"] else ""
    pinned = f", {status['pinned']} pinned" if status["pinned"] else ""
    trouble = "" if status["writing"] else "; it cannot be written to, so events are checked but not kept"
    segments = counted(status["segments"], "segment")
    yield f"Disk      {status['bytes'] / 1e6:,.1f} MB{limit} in {segments}{pinned}{trouble}"
