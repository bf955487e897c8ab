"""For an engine that blocks while it has no work, and so would never poll for the results of its last step."""

import math
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext

import torch

from kvforensics.errors import describe_error
from kvforensics.events.gap_reasons import GapReason
from kvforensics.probe.probe import Probe

_QUIET_SECONDS = 0.01  # a busy engine polls for itself
_POLLER_IDLE_SECONDS = 1.0  # its thread outlasts a step, as starting one for each would slow the engine


class IdleDrainer:
    """Runs `Probe.drain` on a thread. Between `start` and `stop`, nothing else may use the probe."""

    def __init__(self, probe: Probe, device: torch.device) -> None:
        self._probe = probe
        self._cancelled = threading.Event()
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()  # of the poller's use of the probe, and of these two
        self._poller: threading.Thread | None = None
        self._poll_from = math.inf
        self._device_module = None if device.type == "cpu" else torch.get_device_module(device)
        self._stream = self._device_module and self._device_module.current_stream(device)

    def start(self) -> None:
        source = self._probe.source
        if self._thread is None and (source.d2h_queue.waiting or source.settings.tensors == "findings"):
            self._cancelled.clear()
            # Not a daemon, so that a script that exits now waits for it.
            self._thread = threading.Thread(target=self._drain, name="kvforensics", daemon=False)
            self._thread.start()

    def poll_when_quiet(self) -> None:
        """For an engine that may or may not step again. Cheap enough for every step; `stop` ends it too."""
        if not self._probe.source.d2h_queue.waiting:
            return
        with self._lock:
            self._poll_from = time.monotonic() + _QUIET_SECONDS
            if self._poller is None:
                self._poller = threading.Thread(target=self._poll, name="kvforensics", daemon=True)
                self._poller.start()

    def stop(self) -> None:
        """Returns promptly, since the threads never block on the device or the collector."""
        if self._poller:
            with self._lock:
                self._poll_from = math.inf
        if self._thread:
            self._cancelled.set()
            self._thread.join()
            self._thread = None

    def _drain(self) -> None:
        self._on_stream(lambda: self._probe.drain(self._cancelled))

    def _poll(self) -> None:
        source = self._probe.source
        last_wanted = time.monotonic()
        while True:
            # Each wake-up takes the GIL from the engine, so there is none before a poll can be due.
            until_due = self._poll_from - time.monotonic()
            time.sleep(min(until_due, _QUIET_SECONDS) if until_due > 0 else _QUIET_SECONDS / 2)
            with self._lock:
                now = time.monotonic()
                if self._poll_from < math.inf and source.d2h_queue.waiting and source.link.open:
                    last_wanted = now
                    if now >= self._poll_from and not (self._thread and self._thread.is_alive()):
                        self._on_stream(self._probe.poll)
                elif now > last_wanted + _POLLER_IDLE_SECONDS:
                    self._poller = None
                    self._poll_from = math.inf
                    return

    def _on_stream(self, use_probe: Callable[[], None]) -> None:
        try:
            with self._device_module.stream(self._stream) if self._device_module else nullcontext():
                use_probe()
        except Exception as error:
            self._probe.source.fail(GapReason.LAST_STEP_FAILED.message(error=describe_error(error)))
