"""What a collector does beyond recording. Only the standard library is needed here."""

from dataclasses import dataclass
from typing import NamedTuple


class HostPort(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class LiveOptions:
    capture: str = ""  # the folder, as alerts name it; the collector fills it in
    on_finding: str | None = None
    metrics: HostPort | None = None
    listen: HostPort | None = None
    peers: tuple[HostPort, ...] = ()

    def __post_init__(self) -> None:
        # JSON brings them back as lists.
        for name in ("metrics", "listen"):
            if address := getattr(self, name):
                object.__setattr__(self, name, HostPort(*address))
        object.__setattr__(self, "peers", tuple(HostPort(*each) for each in self.peers))
