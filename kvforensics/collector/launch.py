"""Starts, restarts and stops the collector process. The engine's process imports this: standard library only."""

import contextlib
import os
import secrets
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from kvforensics.collector import run_key
from kvforensics.collector.config import MAX_SOCKET_FOLDER, CollectorConfig
from kvforensics.errors import BadInput, Fault, cause_of, warn
from kvforensics.events.settings import VARIABLE, Settings

_SITECUSTOMIZE_FOLDER = Path(__file__).parent.parent / "engines" / "inject"
_START_SECONDS = 20.0  # how long a flight recorder may delay the engine's start
_MAX_BACKOFF_SECONDS = 30.0
_STABLE_SECONDS = 60.0  # a collector that lived this long is restarted without backoff


def environment(settings: Settings) -> dict[str, str]:
    """This process's environment, plus the variables that make every Python under it load the probe."""
    python_path = os.pathsep.join(filter(None, [str(_SITECUSTOMIZE_FOLDER), os.environ.get("PYTHONPATH")]))
    return {**os.environ, VARIABLE: settings.dumps(), "PYTHONPATH": python_path}


def _new_socket_folder() -> str:
    """A path that the collector will create. It is in memory if possible, so that a full disk does not matter."""
    parent = "/dev/shm"
    if "TMPDIR" in os.environ or not os.access(parent, os.W_OK):
        with contextlib.suppress(OSError):
            parent = tempfile.gettempdir()
    if len(parent) >= MAX_SOCKET_FOLDER - 20:
        parent = "/tmp"
    return os.path.join(parent, f"kvforensics-{secrets.token_hex(6)}")


class CollectorProcess:
    def __init__(
        self, folder: Path, settings: Settings, info: dict[str, Any], log: IO[bytes] | None = None, **options: Any
    ) -> None:
        """`log` replaces standard error. `options` are the other fields of `CollectorConfig`.

        Raises if the collector cannot start, except for a flight recorder (`keep`), which goes on trying.
        """
        self._log = log
        self._own_socket_folder = None if settings.socket else _new_socket_folder()
        if self._own_socket_folder:
            settings = replace(settings, socket=os.path.join(self._own_socket_folder, "socket"))
        self.settings = settings
        is_flight_recorder = bool(options.get("keep"))
        self._config = CollectorConfig(str(folder.absolute()), settings, info, resume=is_flight_recorder, **options)
        self._config.check()
        self._backoff = 0.0
        self._restart_at: float | None = None
        self._spawn(self._config, subprocess.PIPE)
        assert self._process.stdout is not None
        with self._process.stdout as output:
            answered = select.select([output], [], [], _START_SECONDS if is_flight_recorder else None)[0]
            answer, _, detail = os.fsdecode(output.readline() if answered else b"").strip().partition(" ")
        if answer == "ready":
            self.settings = replace(settings, seed=detail)
        elif not is_flight_recorder:
            self.finish()
            raise BadInput(detail) if detail else Fault("the collector did not start; see the message above")

    def _spawn(self, config: CollectorConfig, stdout: int) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "kvforensics.collector", config.dumps()],
            stdin=subprocess.PIPE,
            stdout=stdout,
            stderr=self._log,
            # Out of reach of the terminal's Ctrl-C, and of an engine that kills its process group.
            start_new_session=True,
        )
        self._started_at = time.monotonic()

    def restart_if_dead(self) -> None:
        """Restart the collector if it has died. Call at least once a second; it never blocks or raises."""
        now = time.monotonic()
        status = self._process.poll()
        if status is None:
            return
        if self._restart_at is None:
            if now - self._started_at >= _STABLE_SECONDS:
                self._backoff = 0.0
            cause = f"signal {-status}" if status < 0 else f"status {status}"
            self._schedule_restart(f"the collector died ({cause})")
        if self._restart_at is not None and now >= self._restart_at:
            try:
                self._request_stop()
                self._spawn(replace(self._config, restarted=True), subprocess.DEVNULL)
                self._restart_at = None
            except OSError as error:
                self._schedule_restart(f"no collector could be started ({cause_of(error)})")

    def _schedule_restart(self, why: str) -> None:
        when = f" in {self._backoff:.0f} s" if self._backoff else ""
        warn(f"{why}; starting another{when}")
        self._restart_at = time.monotonic() + self._backoff if self._backoff else 0.0
        self._backoff = min(max(1.0, 2 * self._backoff), _MAX_BACKOFF_SECONDS)

    def _request_stop(self) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError, ValueError), self._process.stdin as stop_pipe:
            stop_pipe.write(b".")

    def finish(self) -> bool:
        """Wait until the capture is closed. Returns whether a collector was there to close it."""
        self._request_stop()
        if self._process.poll() is None and _is_suspended(self._process.pid):
            self._process.send_signal(signal.SIGCONT)
        status = self._process.wait()
        if self._own_socket_folder:
            run_key.forget(Path(self._own_socket_folder))
            shutil.rmtree(self._own_socket_folder, ignore_errors=True)
        return status == 0


def _is_suspended(child_pid: int) -> bool:
    with contextlib.suppress(ChildProcessError):
        return os.waitid(os.P_PID, child_pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
    return False
