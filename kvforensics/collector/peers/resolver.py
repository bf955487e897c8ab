"""Resolves the names of --peer again and again, on a thread, as a DNS look-up may take seconds."""

import contextlib
import socket
import threading

from kvforensics.collector.live_options import HostPort

RESOLVE_SECONDS = 5.0


def resolve(name: HostPort) -> list[HostPort]:
    """A host with both kinds of address is one peer, so IPv6 counts only where there is no IPv4."""
    with contextlib.suppress(OSError, UnicodeError):
        entries = socket.getaddrinfo(*name, type=socket.SOCK_STREAM)
        ipv4_entries = [entry for entry in entries if entry[0] == socket.AF_INET]
        hosts = {str(address[0]) for *_, address in ipv4_entries or entries}
        return [HostPort(host, name.port) for host in sorted(hosts)]
    return []


class PeerResolver:
    def __init__(self, names: tuple[HostPort, ...]) -> None:
        # The thread replaces this dict, and never mutates it. A name that has not resolved yet has no addresses.
        self.addresses: dict[HostPort, list[HostPort]] = {name: [] for name in names}
        self._closed = threading.Event()
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self) -> None:
        while not self._closed.is_set():
            for name in self.addresses:
                addresses = resolve(name)
                if addresses and addresses != self.addresses[name]:  # a failed look-up changes nothing
                    self.addresses = self.addresses | {name: addresses}
            self._closed.wait(RESOLVE_SECONDS if all(self.addresses.values()) else RESOLVE_SECONDS / 5)

    def close(self) -> None:
        self._closed.set()
