"""Starting a collector, starting it again if it dies, and stopping it. Only the standard library is needed here."""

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

from kvforensics.collector.config import MAX_SOCKET_FOLDER, CollectorConfig
from kvforensics.errors import BadInput, Fault, cause_of, warn
from kvforensics.events.settings import VARIABLE, Settings

_INJECTED = Path(__file__).parent.parent / "engines" / "inject"
_START_SECONDS = 20.0  # that a flight recorder may keep its command waiting
_LONGEST_PAUSE, _SETTLED_SECONDS = 30.0, 60.0


def environment(settings: Settings) -> dict[str, str]:
    """Ours, with what makes each Python in a command load the probe."""
    python_path = os.pathsep.join(filter(None, [str(_INJECTED), os.environ.get("PYTHONPATH")]))
    return {**os.environ, VARIABLE: settings.dumps(), "PYTHONPATH": python_path}


def _private_folder() -> str:
    """The collector makes it. In memory where that can be, so that a full disk does not stand in the way."""
    parent = "/dev/shm"
    if "TMPDIR" in os.environ or not os.access(parent, os.W_OK):
        with contextlib.suppress(OSError):
            parent = tempfile.gettempdir()
    return os.path.join(
        parent if len(parent) < MAX_SOCKET_FOLDER - 20 else "/tmp", f"kvforensics-{secrets.token_hex(6)}"
    )


class CollectorProcess:
    def __init__(
        self, folder: Path, settings: Settings, info: dict[str, Any], log: IO[bytes] | None = None, **options: Any
    ) -> None:
        """`options` are the other fields of a `CollectorConfig`. With `keep`, only one that makes no sense is refused."""
        self._log = log  # in place of standard error
        self._private = None if settings.socket else _private_folder()
        self.settings = replace(settings, socket=os.path.join(self._private, "socket")) if self._private else settings
        self._plan = CollectorConfig(
            str(folder.absolute()), self.settings, info, resume=bool(options.get("keep")), **options
        )
        self._plan.check()
        self._pause, self._started = 0.0, time.monotonic()
        self._restart_at: float | None = None
        self._process = self._spawn(self._plan, subprocess.PIPE)
        assert self._process.stdout is not None
        with self._process.stdout as output:
            in_time = select.select([output], [], [], _START_SECONDS if self._plan.keep else None)[0]
            answer, _, rest = os.fsdecode(output.readline() if in_time else b"").strip().partition(" ")
        if answer == "ready":
            self.settings = replace(self.settings, seed=rest)
        elif not self._plan.keep:
            self.finish()
            raise BadInput(rest) if rest else Fault("the collector did not start; see the message above")

    def _spawn(self, plan: CollectorConfig, output: int) -> "subprocess.Popen[bytes]":
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "kvforensics.collector", plan.dumps()],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=self._log,
            # Out of reach of the terminal's Ctrl-C, and of an engine that kills its process group.
            start_new_session=True,
        )

    def tend(self) -> None:
        """Call at least once a second while the command runs. It never waits, and never raises."""
        now, status = time.monotonic(), self._process.poll()
        if status is None:
            return
        if self._restart_at is None:
            self._pause *= now - self._started < _SETTLED_SECONDS
            self._put_off(f"the collector died ({f'signal {-status}' if status < 0 else f'status {status}'})")
        if self._restart_at is not None and now >= self._restart_at:
            try:
                self._hang_up()
                self._process = self._spawn(replace(self._plan, restarted=True), subprocess.DEVNULL)
                self._restart_at, self._started = None, now
            except OSError as error:
                self._put_off(f"no collector could be started ({cause_of(error)})")

    def _put_off(self, why: str) -> None:
        when = f" in {self._pause:.0f} s" if self._pause else ""
        warn(f"{why}; starting another{when}")
        self._restart_at = time.monotonic() + self._pause if self._pause else 0.0
        self._pause = min(max(1.0, 2 * self._pause), _LONGEST_PAUSE)

    def _hang_up(self) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError, ValueError), self._process.stdin as ending:
            ending.write(b".")

    def finish(self) -> bool:
        """Wait until the capture is closed. Returns whether a collector was there to close it."""
        self._hang_up()
        if self._process.poll() is None and _is_stopped(self._process.pid):
            self._process.send_signal(signal.SIGCONT)
        status = self._process.wait()
        if self._private:
            shutil.rmtree(self._private, ignore_errors=True)
        return status == 0


def _is_stopped(child: int) -> bool:
    with contextlib.suppress(ChildProcessError):
        return os.waitid(os.P_PID, child, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
    return False
