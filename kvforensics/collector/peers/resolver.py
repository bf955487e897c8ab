"""The addresses behind each --peer, looked up again and again on a thread, as a resolver may take seconds."""

import contextlib
import socket
import threading

from kvforensics.collector.live_options import HostPort

RESOLVE_SECONDS = 5.0


def resolve(name: HostPort) -> list[HostPort]:
    """A host with both kinds of address is one peer, so IPv6 counts only where there is no IPv4."""
    with contextlib.suppress(OSError, UnicodeError):
        found = socket.getaddrinfo(*name, type=socket.SOCK_STREAM)
        hosts = {str(each[4][0]) for each in [each for each in found if each[0] == socket.AF_INET] or found}
        return [HostPort(host, name.port) for host in sorted(hosts)]
    return []


class PeerResolver:
    def __init__(self, names: tuple[HostPort, ...]) -> None:
        # Replaced whole, never changed. A name that has not resolved yet has no addresses.
        self.addresses: dict[HostPort, list[HostPort]] = {name: [] for name in names}
        self._closed = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        while not self._closed.is_set():
            for name in self.addresses:
                # A failed look-up says nothing of the peers.
                if (found := resolve(name)) and found != self.addresses[name]:
                    self.addresses = self.addresses | {name: found}
            self._closed.wait(RESOLVE_SECONDS if all(self.addresses.values()) else RESOLVE_SECONDS / 5)

    def close(self) -> None:
        self._closed.set()
