"""Alerts as JSON lines, at a bounded rate."""

import json
import select
import socket
import threading
import time
from collections import Counter, defaultdict
from typing import Any

from kvforensics.collector.alerts import sinks
from kvforensics.collector.live.recent import Recent
from kvforensics.collector.live_options import LiveOptions
from kvforensics.events.model import Record

FINDINGS_AT_ONCE, _FINDINGS_A_SECOND = 200, 10.0  # of each kind
_WARNINGS_AT_ONCE, _WARNINGS_A_SECOND = 20, 0.1
_REPEAT_SECONDS = 60.0
_STORM_SECONDS = 10.0
_CLOSING_SECONDS = 10.0
_UNBOUNDED = ("pool", "reader", "writer", "origin", "positions", "message")


class _Allowance:
    def __init__(self, at_once: int, a_second: float) -> None:
        self._most, self._rate, self._left, self._when = at_once, a_second, float(at_once), time.monotonic()

    def take(self) -> bool:
        now = time.monotonic()
        self._left, self._when = min(self._left + (now - self._when) * self._rate, self._most), now
        allowed = self._left >= 1
        self._left -= allowed
        return allowed


def _cut(value: Any, most: int) -> Any:
    if isinstance(value, dict):
        return {key: _cut(each, most) for key, each in value.items()}
    return value[:most] if isinstance(value, str) else value[: most // 8] if isinstance(value, list) else value


def encode(record: Record) -> bytes:
    """A pipe takes this much in one piece, so the engine's own output never lands in the middle."""
    line, most = json.dumps(record), 1024
    unbounded = {field: record[field] for field in _UNBOUNDED if field in record}
    while len(line) >= select.PIPE_BUF and most:
        line, most = json.dumps(record | _cut(unbounded, most) | {"truncated": True}), most // 2
    return line.encode() + b"\n"


class AlertWriter:
    def __init__(self, options: LiveOptions, key_id: str) -> None:
        self._key_id = key_id
        self._warnings: Counter[str] = Counter()
        self._origin = {"host": socket.gethostname(), "capture": options.capture}
        self._errors = sinks.standard_error()
        self._command = sinks.command(options.on_finding, self.warn) if options.on_finding else None
        self._findings: dict[str, _Allowance] = defaultdict(lambda: _Allowance(FINDINGS_AT_ONCE, _FINDINGS_A_SECOND))
        self._others: dict[str, _Allowance] = defaultdict(lambda: _Allowance(_WARNINGS_AT_ONCE, _WARNINGS_A_SECOND))
        self._said: Recent[tuple[str, str], float] = Recent(1024)
        self._unsaid: Counter[str] = Counter()
        self._left_out = self._left_out_told = 0
        self._storm_told = float("-inf")
        self._lock = threading.Lock()  # the command's threads warn too

    def _say(self, alert: str, record: Record) -> bytes:
        line = encode({"alert": alert, **record, "time": time.time(), **self._origin})
        self._errors.put(line)
        return line

    def finding(self, record: Record) -> None:
        if not self._findings[record["kind"]].take():
            self._left_out += 1
            return
        line = self._say("finding", record)
        if self._command and not self._command.put(line):
            self.warn("on-finding", "the command of --on-finding is too far behind, and misses findings")

    def warn(self, kind: str, sentence: str, peer: str | None = None) -> None:
        key, now = (kind, peer or sentence), time.monotonic()
        with self._lock:
            self._warnings[kind] += 1
            if now - self._said.get(key, float("-inf")) < _REPEAT_SECONDS or not self._others[kind].take():
                self._unsaid[kind] += 1
                return
            self._said.put(key, now)
            record = {"kind": kind, "message": sentence, "left_out": self._unsaid.pop(kind, 0)}
            self._say("warning", record | ({"peer": peer, "key": self._key_id} if peer else {}))

    def recovered(self, kind: str, sentence: str, peer: str) -> None:
        with self._lock:
            if self._said.pop((kind, peer), None) is not None:
                self._say("recovery", {"kind": kind, "message": sentence, "peer": peer})

    def warnings(self) -> dict[str, int]:
        with self._lock:
            return dict(self._warnings)

    def dropped(self) -> dict[str, int]:
        return {
            "storm": self._left_out,
            "stderr": self._errors.dropped,
            "command": self._command.dropped if self._command else 0,
        }

    def poll(self) -> None:
        if time.monotonic() - self._storm_told > _STORM_SECONDS:
            self._tell_storm()

    def _tell_storm(self) -> None:
        if untold := self._left_out - self._left_out_told:
            self._left_out_told, self._storm_told = self._left_out, time.monotonic()
            sentence = "findings come too fast for a line each; the metrics count them, and the capture has them"
            self._say("warning", {"kind": "storm", "message": sentence, "left_out": untold})

    def close(self) -> None:
        self._tell_storm()
        if self._command and not self._command.close(_CLOSING_SECONDS):
            self.warn("on-finding", "the collector ends before the command of --on-finding has dealt with all findings")
        self._errors.close(2.0)
