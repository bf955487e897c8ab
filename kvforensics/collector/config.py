"""All that one collector is asked to do. Only the standard library is needed here."""

import json
import os
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from kvforensics.collector import keys
from kvforensics.collector.live_options import LiveOptions
from kvforensics.errors import BadInput
from kvforensics.events.settings import Settings

MAX_SOCKET_FOLDER = 80  # a socket's whole path must fit in 108 bytes


@dataclass(frozen=True)
class CollectorConfig:
    folder: str
    settings: Settings
    info: dict[str, Any] = field(default_factory=dict)
    key_file: str | None = None
    keep: int | None = None
    standby: bool = False
    live: LiveOptions = field(default_factory=LiveOptions)
    resume: bool = False  # the folder may hold an earlier flight recorder's runs
    restarted: bool = False  # the same `capture` had a collector here, which died

    def dumps(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def loads(text: str) -> "CollectorConfig":
        fields = json.loads(text)
        return CollectorConfig(
            **fields | {"settings": Settings(**fields["settings"]), "live": LiveOptions(**fields["live"])}
        )

    def key(self) -> bytes | None:
        return keys.load(Path(self.key_file)) if self.key_file else None

    def check(self) -> None:
        """Refuse what no later attempt would mend."""
        if sys.platform != "linux":
            raise BadInput("recording needs Linux; `import`, `analyze` and `report` work anywhere")
        if self.key_file and Path(self.folder).resolve() in Path(self.key_file).resolve().parents:
            raise BadInput("whoever has a capture and its key can guess its text; keep the key file outside it")


def socket_path_in(folder: Path) -> str:
    """Within a folder of our own: the one that two containers share is often open to all."""
    if len(os.fsencode(folder.absolute())) > MAX_SOCKET_FOLDER:
        raise BadInput(f"{folder} is too long a path for a socket; choose one of at most {MAX_SOCKET_FOLDER} bytes")
    return str(folder.absolute() / "kvforensics" / "socket")
