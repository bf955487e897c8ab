"""Starting and stopping a collector. Only the standard library is needed here."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from kvforensics.collector.plan import Plan
from kvforensics.errors import BadInput, Fault
from kvforensics.events.settings import Settings
from kvforensics.store import folder as capture_folder

_MAX_SOCKET_FOLDER = 70  # a socket's whole path must fit in 108 bytes


class Collector:
    def __init__(self, folder: Path, settings: Settings, info: dict[str, Any], **options: Any) -> None:
        """`options` are the other fields of a `Plan`."""
        plan = Plan(str(folder.absolute()), settings, info, **options)
        plan.check()
        plan.key()
        capture_folder.create(folder, resume=plan.keep is not None)
        self._private = None
        if not settings.socket:
            temporary = tempfile.gettempdir()
            self._private = tempfile.mkdtemp(
                prefix="kvforensics-", dir=temporary if len(temporary) < _MAX_SOCKET_FOLDER else "/tmp"
            )
            settings = replace(settings, socket=os.path.join(self._private, "socket"))
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "kvforensics.collector", replace(plan, settings=settings).dumps()],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            # Out of reach of the terminal's Ctrl-C, and of an engine that kills its process group.
            start_new_session=True,
        )
        assert self._process.stdout is not None
        with self._process.stdout as output:
            answer, _, rest = output.readline().decode().strip().partition(" ")
        if answer != "ready":
            self.finish()
            raise BadInput(rest) if rest else Fault("the collector did not start; see the message above")
        self.settings = replace(settings, seed=rest)

    def finish(self) -> bool:
        """Wait until the capture is closed. Returns whether the collector lasted that long."""
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError), self._process.stdin as control:
            control.write(b".")
        status = self._process.wait()
        if self._private:
            shutil.rmtree(self._private, ignore_errors=True)
        return status == 0
