"""A collector's configuration. The engine's process imports this, so it uses only the standard library."""

import json
import os
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from kvforensics.collector.live_options import LiveOptions
from kvforensics.errors import BadInput
from kvforensics.events.settings import Settings

MAX_SOCKET_FOLDER = 80  # bytes; a socket's whole path must fit in 108


@dataclass(frozen=True)
class CollectorConfig:
    folder: str
    settings: Settings
    info: dict[str, Any] = field(default_factory=dict)  # stored in the capture's header
    key_file: str | None = None
    keep: int | None = None  # the size cap of a flight recorder, in bytes
    standby: bool = False
    live: LiveOptions = field(default_factory=LiveOptions)
    resume: bool = False  # the folder may hold an earlier flight recorder's runs
    restarted: bool = False  # this collector replaces one of the same `capture` command, which died

    def dumps(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def loads(text: str) -> "CollectorConfig":
        fields = json.loads(text)
        fields["settings"] = Settings(**fields["settings"])
        fields["live"] = LiveOptions(**fields["live"])
        return CollectorConfig(**fields)

    def check(self) -> None:
        """Refuse what retrying would not fix."""
        if sys.platform != "linux":
            raise BadInput("recording needs Linux; `import`, `analyze` and `report` work anywhere")
        if self.key_file and Path(self.folder).resolve() in Path(self.key_file).resolve().parents:
            raise BadInput("whoever has a capture and its key can guess its text; keep the key file outside it")


def socket_path_in(folder: Path) -> str:
    """The socket goes in a private subfolder, since a volume that two containers share is often world-writable."""
    if len(os.fsencode(folder.absolute())) > MAX_SOCKET_FOLDER:
        raise BadInput(f"{folder} is too long a path for a socket; choose one of at most {MAX_SOCKET_FOLDER} bytes")
    return str(folder.absolute() / "kvforensics" / "socket")
