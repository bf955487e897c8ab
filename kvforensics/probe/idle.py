"""For an engine that blocks while it has no work, and so would never poll for the results of its last step."""

import threading
from contextlib import nullcontext

import torch

from kvforensics.errors import describe_error
from kvforensics.events.gap_reasons import GapReason
from kvforensics.probe.probe import Probe


class IdleDrainer:
    """Runs `Probe.drain` on a thread. Between `start` and `stop`, nothing else may use the probe."""

    def __init__(self, probe: Probe, device: torch.device) -> None:
        self._probe = probe
        self._cancelled = threading.Event()
        self._thread: threading.Thread | None = None
        self._device_module = None if device.type == "cpu" else torch.get_device_module(device)
        self._stream = self._device_module and self._device_module.current_stream(device)

    def start(self) -> None:
        source = self._probe.source
        if self._thread is None and (source.d2h_queue.waiting or source.settings.tensors == "findings"):
            self._cancelled.clear()
            # Not a daemon, so that a script that exits now waits for it.
            self._thread = threading.Thread(target=self._drain, name="kvforensics", daemon=False)
            self._thread.start()

    def stop(self) -> None:
        """Returns promptly, since the thread never blocks on the device or the collector."""
        if self._thread:
            self._cancelled.set()
            self._thread.join()
            self._thread = None

    def _drain(self) -> None:
        try:
            with self._device_module.stream(self._stream) if self._device_module else nullcontext():
                self._probe.drain(self._cancelled)
        except Exception as error:
            self._probe.source.fail(GapReason.LAST_STEP_FAILED.message(error=describe_error(error)))
