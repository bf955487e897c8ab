"""Writes alerts as JSON lines, at a limited rate."""

import json
import math
import select
import socket
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import Any

from cachetools import FIFOCache

from kvforensics.collector.alerts import sinks
from kvforensics.collector.live_options import LiveOptions
from kvforensics.events.model import Record

# For each kind: the lines allowed in a burst, and then per second.
_FINDING_RATE = 200, 10.0
_WARNING_RATE = 20, 0.1
_REPEAT_SECONDS = 60.0  # between two identical warnings
_STORM_SECONDS = 10.0  # between two reports of findings that got no line
_COMMAND_CLOSE_SECONDS = 10.0
_STDERR_CLOSE_SECONDS = 2.0
_UNBOUNDED_FIELDS = ("pool", "reader", "writer", "origin", "positions", "message", "request")


class _TokenBucket:
    def __init__(self, burst: int, per_second: float) -> None:
        self._burst = burst
        self._per_second = per_second
        self._tokens = float(burst)
        self._filled_at = time.monotonic()

    def take(self) -> bool:
        now = time.monotonic()
        self._tokens = min(self._tokens + (now - self._filled_at) * self._per_second, self._burst)
        self._filled_at = now
        if self._tokens < 1:
            return False
        self._tokens -= 1
        return True


def _truncate(value: Any, max_length: int) -> Any:
    if isinstance(value, dict):
        return {key: _truncate(item, max_length) for key, item in value.items()}
    if isinstance(value, list):
        return value[: max_length // 8]
    return value[:max_length] if isinstance(value, str) else value


def _encode(record: Record) -> bytes:
    """At most PIPE_BUF bytes, which a pipe takes atomically, so the engine's own output cannot split the line."""
    line = json.dumps(record)
    unbounded = {field: record[field] for field in _UNBOUNDED_FIELDS if field in record}
    max_length = 1024
    while len(line) >= select.PIPE_BUF and max_length:
        line = json.dumps(record | _truncate(unbounded, max_length) | {"truncated": True})
        max_length //= 2
    return line.encode() + b"\n"


class AlertWriter:
    def __init__(self, options: LiveOptions, key_id: str) -> None:
        self._key_id = key_id
        self._common_fields = {"host": socket.gethostname(), "capture": options.capture}
        self._stderr = sinks.stderr_sink()
        self._command = sinks.command_sink(options.on_finding, self.warn) if options.on_finding else None
        self._finding_limits: dict[Hashable, _TokenBucket] = defaultdict(lambda: _TokenBucket(*_FINDING_RATE))
        self._warning_limits: dict[str, _TokenBucket] = defaultdict(lambda: _TokenBucket(*_WARNING_RATE))
        self._warning_counts: Counter[str] = Counter()
        self._warned_at: FIFOCache[tuple[str, str], float] = FIFOCache(1024)  # by kind, and peer or message
        self._suppressed_warnings: Counter[str] = Counter()  # since the last line of each kind
        self._suppressed_guard_lines: Counter[str] = Counter()  # likewise
        self._suppressed_findings = 0
        self._suppressed_findings_reported = 0
        self._storm_reported_at = -math.inf
        self._lock = threading.Lock()  # the command's threads warn too

    def _write(self, alert: str, record: Record) -> bytes:
        line = _encode({"alert": alert, **record, "time": time.time(), **self._common_fields})
        self._stderr.put(line)
        return line

    def finding(self, record: Record) -> None:
        # Contained findings must not use up the lines of those that were delivered.
        if not self._finding_limits[record["kind"], record.get("contained")].take():
            self._suppressed_findings += 1
            return
        line = self._write("finding", record)
        if self._command and not self._command.put(line):
            self.warn("on-finding", "the command of --on-finding is too far behind, and misses findings")

    def guard(self, record: Record) -> None:
        """The metrics count those that come too fast for a line each."""
        if self._finding_limits[record["kind"]].take():
            self._write("guard", record | {"left_out": self._suppressed_guard_lines.pop(record["kind"], 0)})
        else:
            self._suppressed_guard_lines[record["kind"]] += 1

    def warn(self, kind: str, message: str, peer: str | None = None) -> None:
        key = kind, peer or message
        now = time.monotonic()
        with self._lock:
            self._warning_counts[kind] += 1
            if now - self._warned_at.get(key, -math.inf) < _REPEAT_SECONDS or not self._warning_limits[kind].take():
                self._suppressed_warnings[kind] += 1
                return
            self._warned_at[key] = now
            record = {"kind": kind, "message": message, "left_out": self._suppressed_warnings.pop(kind, 0)}
            if peer:
                record |= {"peer": peer, "key": self._key_id}
            self._write("warning", record)

    def recovered(self, kind: str, message: str, peer: str) -> None:
        """Writes nothing unless a warning of this kind was written about the peer."""
        with self._lock:
            if self._warned_at.pop((kind, peer), None) is not None:
                self._write("recovery", {"kind": kind, "message": message, "peer": peer})

    def warning_counts(self) -> dict[str, int]:
        with self._lock:
            return dict(self._warning_counts)

    def dropped_counts(self) -> dict[str, int]:
        return {
            "storm": self._suppressed_findings,
            "stderr": self._stderr.dropped,
            "command": self._command.dropped if self._command else 0,
        }

    def poll(self) -> None:
        if time.monotonic() - self._storm_reported_at > _STORM_SECONDS:
            self._report_storm()

    def _report_storm(self) -> None:
        if unreported := self._suppressed_findings - self._suppressed_findings_reported:
            self._suppressed_findings_reported = self._suppressed_findings
            self._storm_reported_at = time.monotonic()
            message = "findings come too fast for a line each; the metrics count them, and the capture has them"
            self._write("warning", {"kind": "storm", "message": message, "left_out": unreported})

    def close(self) -> None:
        self._report_storm()
        if self._command and not self._command.close(_COMMAND_CLOSE_SECONDS):
            self.warn("on-finding", "the collector ends before the command of --on-finding has dealt with all findings")
        self._stderr.close(_STDERR_CLOSE_SECONDS)
