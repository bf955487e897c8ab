"""The stream that passes run on, which every look at their KV must follow."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch


class PassStream:
    """Learnt from a pass: without overlap, older releases use the scheduler's stream and not `forward_stream`."""

    def __init__(self, device: torch.device) -> None:
        self._module = None if device.type == "cpu" else torch.get_device_module(device)
        self._stream = None

    def note(self) -> None:
        """Call within a pass."""
        if self._stream is None and self._module:
            self._stream = self._module.current_stream()

    def entered(self) -> AbstractContextManager[Any]:
        return self._module.stream(self._stream) if self._module else nullcontext()
