"""The recording's settings, which a collector publishes for its probes, and the socket at which they reach it."""

import json
import os
import socket
import struct
from dataclasses import asdict, dataclass

VARIABLE = "KVFORENSICS_CAPTURE"
TENSOR_MODES = ("none", "fingerprints", "findings", "all")
RECONNECT_SECONDS = 0.1  # how often a probe checks whether a collector has come or gone
STRICT = "strict"
GUARD_POLICIES = ("on", STRICT)
MAX_GUARD_WAIT_SECONDS = 600.0
_WIRE_VERSION = 4  # raise it at any change of `wire`, `ring`, `raw_step` or `guard`


class OtherRelease(ValueError):
    """The collector could not read what this probe sends, as when only a sidecar was upgraded."""


@dataclass(frozen=True)
class Settings:
    socket: str = ""  # in a private folder; a collector listens there only while it records
    tensors: str = "fingerprints"
    tokens: bool = False
    fingerprint_mib: float = 64.0  # what the rolling sweep may read, every eighth step
    tenant_pattern: str | None = None
    tenant_header: str | None = None
    seed: str = ""  # of the fingerprints' weights, which all probes under one key share
    recording: str = ""  # an id that is new at each start, and empty on standby
    after_standby: bool = False  # it is the first recording, and was meant to begin late
    for_snapshot: bool = False  # nothing is recorded: probes join only to be asked for a snapshot
    has_peers: bool = False  # the collector asks others about the KV that its engines receive
    has_shared_socket: bool = False  # by --socket-dir, so the engines of any command may join
    # These change the engine, so only its own environment counts, and never what a collector publishes.
    guard: str = ""  # one of GUARD_POLICIES, if there is a guard
    guard_wait: float = 5.0  # seconds
    guard_notes: str = ""  # a file that `capture` reads

    def dumps(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def loads(text: str) -> "Settings":
        return Settings(**json.loads(text))

    @staticmethod
    def from_environment() -> "Settings | None":
        return Settings.loads(os.environ[VARIABLE]) if VARIABLE in os.environ else None

    def beside_socket(self, name: str) -> str:
        return os.path.join(os.path.dirname(self.socket), name)

    def publish(self) -> None:
        """Write them beside the socket, for engines that started before the collector. Call before listening."""
        draft = self.beside_socket("settings.partial")
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
            json.dump({**asdict(self), "wire": _WIRE_VERSION}, file)
        os.replace(draft, self.beside_socket("settings"))

    def published(self) -> "Settings":
        """Read the settings of the collector at this socket. In a sidecar, it may know the socket by another path."""
        with open(self.beside_socket("settings")) as file:
            fields = json.load(file)
        if fields.pop("wire", None) != _WIRE_VERSION:
            raise OtherRelease
        own = {name: getattr(self, name) for name in ("socket", "guard", "guard_wait", "guard_notes")}
        return Settings(**fields | own)


def same_user(connection: socket.socket) -> bool:
    _, user, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(user == os.geteuid())
