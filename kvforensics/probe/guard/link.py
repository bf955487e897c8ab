"""The guard's connection to whichever collector is recording, and the reports that wait for one."""

import contextlib
import socket
import time
from collections import deque
from dataclasses import replace

from kvforensics.events import guard
from kvforensics.events.guard import Hello, Message, Report, Stored
from kvforensics.events.guard_channel import GuardChannel
from kvforensics.events.settings import RECONNECT_SECONDS, Settings, same_user
from kvforensics.probe.guard.requests import GuardedRequest

_MAX_REPORTS = 1 << 17  # beyond that, an outage is on record only as the capture's gap
_UNCHECKED_REPORT_SECONDS = 0.5  # so that a request gets one report for many steps


class GuardLink:
    def __init__(self, settings: Settings, hello: Hello) -> None:
        self.channel: GuardChannel | None = None
        self._settings = settings
        self._hello = hello
        self._connect_at = 0.0
        self._reports: list[Report] = []
        self._unconfirmed: deque[Report] = deque()  # sent, but lost if the collector is killed now
        self._unchecked: dict[GuardedRequest, Report] = {}  # each one's latest, which may still grow
        self._unchecked_due = 0.0

    @property
    def has_reports(self) -> bool:
        return bool(self._reports or self._unchecked or (self.channel and self.channel.unsent))

    @property
    def unsent_tokens(self) -> int:
        """How many unchecked tokens no collector has been told of."""
        unsent = [*(self.channel.unsent if self.channel else ()), *self._reports, *self._unchecked.values()]
        reports = [each for each in unsent if isinstance(each, Report) and each.outcome == guard.UNCHECKED]
        return sum(report.stop - report.start for report in reports)

    def connect(self) -> None:
        if self.channel or time.monotonic() < self._connect_at:
            return
        self._connect_at = time.monotonic() + RECONNECT_SECONDS
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        connection.setblocking(False)
        with contextlib.suppress(OSError, ValueError, TypeError):
            self._settings.published()  # raises for a collector of another release
            connection.connect(self._settings.beside_socket(guard.SOCKET_NAME))
            if same_user(connection):
                self.channel = GuardChannel(connection)
                self.channel.unsent.append(self._hello)
                self.channel.flush()
                return
        connection.close()

    def receive(self) -> list[Message]:
        """`channel` is None afterwards if the collector has gone."""
        if self.channel is None:
            return []
        messages = self.channel.receive()
        for message in messages:
            for _ in range(message.reports if isinstance(message, Stored) else 0):
                self._unconfirmed.popleft()
        if not self.channel.open:
            self._reports = [replace(report, order=0) for report in (*self._unconfirmed, *self._reports)]
            self._unconfirmed.clear()
            self.channel = None
        return messages

    def report(self, report: Report) -> None:
        if len(self._reports) + len(self._unconfirmed) < _MAX_REPORTS:
            self._reports.append(report)

    def report_unchecked(self, request: GuardedRequest, count: int, reason: str) -> None:
        """The request's next `count` tokens."""
        start = request.released_tokens
        last = self._unchecked.pop(request, None)
        if last and (last.stop, last.reason) == (start, reason):
            self._unchecked[request] = replace(last, stop=start + count)
            return
        if last:
            self.report(last)
        if len(self._unchecked) < _MAX_REPORTS:
            report = Report(
                guard.short_id(request.request_id), guard.UNCHECKED, reason, start, start + count, time.time()
            )
            self._unchecked[request] = report

    def flush(self, everything: bool = False) -> None:
        if self.channel is None or not self.has_reports:
            return
        self.channel.flush()
        if self.channel.unsent:
            return
        if everything or time.monotonic() > self._unchecked_due:
            self._unchecked_due = time.monotonic() + _UNCHECKED_REPORT_SECONDS
            self._reports += self._unchecked.values()
            self._unchecked = {}
        self.channel.unsent += self._reports
        self._unconfirmed += self._reports
        self._reports = []
        self.channel.flush()

    def close(self) -> None:
        if self.channel:
            self.channel.close()
            self.channel = None
