"""For an engine that blocks when it has nothing to do, and so never asks whether its last step has landed."""

import threading
from contextlib import nullcontext

import torch

from kvforensics.probe.probe import Probe
from kvforensics.probe.transport.source import describe_error


class IdleDrainer:
    """Has the probe, on a thread of its own, from `start` until it has caught up or the engine calls `stop`."""

    def __init__(self, probe: Probe, device: torch.device) -> None:
        self._probe, self._interrupted = probe, threading.Event()
        self._thread: threading.Thread | None = None
        self._module = None if device.type == "cpu" else torch.get_device_module(device)
        self._stream = self._module and self._module.current_stream(device)

    def start(self) -> None:
        source = self._probe.source
        if self._thread is None and (source.d2h_queue.waiting or source.settings.tensors == "findings"):
            self._interrupted.clear()
            # No daemon: a script that exits now waits the moment that this takes.
            self._thread = threading.Thread(target=self._catch_up, name="kvforensics", daemon=False)
            self._thread.start()

    def stop(self) -> None:
        """The thread never waits for the device or the collector, so neither does this."""
        if self._thread:
            self._interrupted.set()
            self._thread.join()
            self._thread = None

    def _catch_up(self) -> None:
        try:
            with self._module.stream(self._stream) if self._module else nullcontext():
                self._probe.drain(self._interrupted)
        except Exception as error:
            self._probe.source.fail(f"the last step could not be recorded ({describe_error(error)})")
