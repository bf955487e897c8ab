"""The audit's side of a transfer, save or load that it makes late. `engines.delays` is the engine's side."""

import threading
import time
from collections.abc import Callable
from pathlib import Path

from kvforensics.events import delays

_POLL_SECONDS = 0.005
_HOLD_SECONDS = 10.0  # an engine that is safe may run nothing else until the operation has ended
_TOKENS_BEFORE_RELEASE = 12  # so that it lands while another request is in the middle of its answer

_Chunks = Callable[[], list[int | None]]  # how many each other request of the round has had; None once it has ended


class LateOperation:
    def __init__(self, folder: Path, kind: str) -> None:
        self._armed = folder / kind
        self._held = folder / delays.HELD
        self._round_ended = threading.Event()
        self._thread: threading.Thread | None = None
        self.was_held = False

    def arm(self, on_held: Callable[[], None], chunks_of_others: _Chunks) -> None:
        """The engine's next operation of this kind will be held."""
        self._armed.touch()
        self._thread = threading.Thread(target=self._hold, args=(on_held, chunks_of_others), daemon=True)
        self._thread.start()

    def _hold(self, on_held: Callable[[], None], chunks_of_others: _Chunks) -> None:
        while not self._held.exists():
            if self._round_ended.wait(_POLL_SECONDS):
                return
        self.was_held = True
        on_held()
        before = chunks_of_others()
        deadline = time.monotonic() + _HOLD_SECONDS
        while time.monotonic() < deadline and not self._round_ended.wait(_POLL_SECONDS):
            pairs = zip(chunks_of_others(), before, strict=True)
            progress = [now - (then or 0) for now, then in pairs if now is not None]
            if not progress or max(progress) >= _TOKENS_BEFORE_RELEASE:
                break
        self._held.unlink(missing_ok=True)

    def end(self) -> None:
        self._round_ended.set()
        if self._thread:
            self._thread.join()
        self._armed.unlink(missing_ok=True)
        self._held.unlink(missing_ok=True)
