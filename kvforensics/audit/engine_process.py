"""The user's command, run under capture. It gets its own session, so that all its descendants can be stopped."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Collection
from pathlib import Path

import psutil

from kvforensics.audit.requests import ID_PATTERN
from kvforensics.collector.launch import CollectorProcess, environment
from kvforensics.errors import BadInput
from kvforensics.events import delays
from kvforensics.events.settings import Settings
from kvforensics.store.folder import private_opener
from kvforensics.text import printable

_GRACE_SECONDS = 20.0
_LOG_LINES = 12


class EngineProcess:
    def __init__(self, command: list[str], capture: Path, log: Path) -> None:
        self._command = command
        self._log = log
        self._output = open(log, "ab", opener=private_opener)  # noqa: SIM115
        info = {"origin": "capture", "program": Path(command[0]).name}
        self._collector = CollectorProcess(capture, Settings("", tenant_pattern=ID_PATTERN), info, self._output)
        self._scratch = tempfile.TemporaryDirectory(prefix="kvforensics-audit-")
        self.scratch = Path(self._scratch.name)  # for what the engine reads: our adapters, and when to be late
        try:
            self._process = self._start()
        except BadInput:
            self._collector.finish()
            raise

    def _start(self) -> "subprocess.Popen[bytes]":
        try:
            return subprocess.Popen(
                self._command,
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                env=environment(self._collector.settings) | {delays.VARIABLE: str(self.scratch)},
                start_new_session=True,
            )
        except OSError as error:
            raise BadInput(f"cannot run {self._command[0]}: {error.strerror}; check that it starts by itself") from None

    def restart(self) -> None:
        """The capture goes on."""
        self._stop_servers()
        self._process = self._start()

    def _session_pids(self) -> list[int]:
        """A script may exit and leave its servers running, so they need not be its children any more."""
        self._process.poll()
        pids = []
        for pid in psutil.pids():
            with contextlib.suppress(OSError, psutil.Error):
                if os.getsid(pid) == self._process.pid and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                    pids.append(pid)
        return pids

    def supervise_collector(self) -> None:
        self._collector.restart_if_dead()

    def require_running(self) -> None:
        self.supervise_collector()
        if self._process.poll() is not None and not self._session_pids():
            with self._log.open("rb") as log:
                log.seek(max(0, self._log.stat().st_size - 4096))
                tail = log.read().decode(errors="replace").splitlines()[-_LOG_LINES:]
            lines = "".join(f"\n    {printable(line)}" for line in tail)
            status = self._process.returncode
            raise BadInput(f"the command ended with status {status} before it served; see {self._log}{lines}")

    def _servers(self) -> dict[int, tuple[str, ...]]:
        """The command line of each process that was given flags. Their workers have none."""
        servers = {}
        for pid in self._session_pids():
            with contextlib.suppress(psutil.Error):
                words = [os.fsencode(word).decode(errors="replace") for word in psutil.Process(pid).cmdline()]
                if "-c" not in words[1:3] and any(word.startswith("--") for word in words[1:]):
                    servers[pid] = tuple(words)
        return servers

    def command_lines(self) -> list[list[str]]:
        return [list(words) for words in dict.fromkeys(self._servers().values())]

    def stop(self) -> None:
        try:
            self._stop_servers()
        finally:
            self._collector.finish()
            self._output.close()
            self._scratch.cleanup()

    def _stop_servers(self) -> None:
        """The servers go first, so that they can shut down their own workers."""
        try:
            self._signal_and_wait(signal.SIGTERM, self._servers())
            self._signal_and_wait(signal.SIGTERM, self._session_pids())
        finally:
            self._signal_and_wait(signal.SIGKILL, self._session_pids())

    def _signal_and_wait(self, number: signal.Signals, pids: Collection[int]) -> None:
        for pid in pids:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, number)
        deadline = time.monotonic() + _GRACE_SECONDS
        while not set(pids).isdisjoint(self._session_pids()) and time.monotonic() < deadline:
            time.sleep(0.1)
