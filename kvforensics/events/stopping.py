"""Tells the collector that the engines are being stopped on purpose, before any of them is killed."""

import contextlib
from pathlib import Path

from kvforensics.events.settings import Settings

_NAME = "stopping"


def announce(address: Settings | None) -> None:
    """Touch a file, since the caller may have no connection to the collector, or be in a signal handler."""
    if address:
        with contextlib.suppress(OSError):
            Path(address.beside_socket(_NAME)).touch(0o600)


def announced_since(address: Settings, time: float) -> bool:
    try:
        return Path(address.beside_socket(_NAME)).stat().st_mtime >= time
    except OSError:
        return False
