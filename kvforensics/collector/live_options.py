"""Options for alerts, metrics and peers. The engine's process imports this, so it uses only the standard library."""

from dataclasses import dataclass
from typing import NamedTuple


class HostPort(NamedTuple):
    host: str
    port: int

    @property
    def is_ipv6(self) -> bool:
        return ":" in self.host

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if self.is_ipv6 else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class LiveOptions:
    capture: str = ""  # the folder, as alerts name it; the collector fills it in
    on_finding: str | None = None
    metrics: HostPort | None = None
    listen: HostPort | None = None
    peers: tuple[HostPort, ...] = ()

    def __post_init__(self) -> None:
        # JSON turns the addresses into lists.
        for name in ("metrics", "listen"):
            if address := getattr(self, name):
                object.__setattr__(self, name, HostPort(*address))
        object.__setattr__(self, "peers", tuple(HostPort(*peer) for peer in self.peers))
