"""The user's command, run under capture in a session of its own, so that all it starts can be stopped."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Collection
from pathlib import Path

from kvforensics.analysis.views.wording import printable
from kvforensics.audit.requests import TENANT_PATTERN
from kvforensics.collector.launch import CollectorProcess, environment
from kvforensics.errors import BadInput
from kvforensics.events.settings import Settings
from kvforensics.store.folder import private_opener

_GRACE_SECONDS = 20.0
_LOG_LINES = 12


class EngineProcess:
    def __init__(self, command: list[str], capture: Path, log: Path) -> None:
        self._log, self._output = log, open(log, "ab", opener=private_opener)  # noqa: SIM115
        info = {"origin": "capture", "program": Path(command[0]).name}
        self._collector = CollectorProcess(capture, Settings("", tenant_pattern=TENANT_PATTERN), info, self._output)
        try:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                env=environment(self._collector.settings),
                start_new_session=True,
            )
        except OSError as error:
            self._collector.finish()
            raise BadInput(f"cannot run {command[0]}: {error.strerror}; check that it starts by itself") from None

    def _members(self) -> list[int]:
        """A script may end and leave its servers running."""
        self._process.poll()
        members = []
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                state, _, _, session = (entry / "stat").read_bytes().rpartition(b")")[2].split()[:4]
                members += [int(entry.name)] * (state != b"Z" and int(session) == self._process.pid)
        return sorted(members)

    def tend(self) -> None:
        self._collector.tend()

    def expect_running(self) -> None:
        self.tend()
        if self._process.poll() is not None and not self._members():
            with self._log.open("rb") as log:
                log.seek(max(0, self._log.stat().st_size - 4096))
                tail = log.read().decode(errors="replace").splitlines()[-_LOG_LINES:]
            lines = "".join(f"\n    {printable(line)}" for line in tail)
            status = self._process.returncode
            raise BadInput(f"the command ended with status {status} before it served; see {self._log}{lines}")

    def _servers(self) -> dict[int, list[str]]:
        """The processes that were given flags, and not their workers."""
        servers = {}
        for pid in self._members():
            with contextlib.suppress(OSError):
                line = Path(f"/proc/{pid}/cmdline").read_bytes().rstrip(b"\0").decode(errors="replace")
                words = line.split("\0")
                if "-c" not in words[1:3] and any(word.startswith("--") for word in words[1:]):
                    servers[pid] = words
        return servers

    def command_lines(self) -> list[list[str]]:
        return list(map(list, dict.fromkeys(map(tuple, self._servers().values()))))

    def stop(self) -> None:
        """The servers first, so that they end their own workers in order."""
        try:
            self._end(signal.SIGTERM, self._servers())
            self._end(signal.SIGTERM, self._members())
        finally:
            self._end(signal.SIGKILL, self._members())
            self._collector.finish()
            self._output.close()

    def _end(self, how: signal.Signals, pids: Collection[int]) -> None:
        for pid in pids:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, how)
        deadline = time.monotonic() + _GRACE_SECONDS
        while not set(pids).isdisjoint(self._members()) and time.monotonic() < deadline:
            time.sleep(0.1)
