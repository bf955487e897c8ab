"""What a collector tells while it records: alerts, metrics, and what its peers need to know."""

import json
import sys
from typing import NamedTuple

from kvforensics.check.results import Finding
from kvforensics.collector.ledger import Ledger, Observer
from kvforensics.collector.live_options import LiveOptions
from kvforensics.events.model import Event


class Status(NamedTuple):
    recording: bool
    engines: int
    backlog_bytes: int
    lag_seconds: float


class Live(Observer):
    def __init__(self, options: LiveOptions, ledger: Ledger, key: bytes | None, key_id: str) -> None:
        self._options = options

    def found(self, finding: Finding) -> None:
        line = {"alert": "finding", "kind": finding.kind, "cause": finding.cause, "capture": self._options.capture}
        print(json.dumps(line), file=sys.stderr, flush=True)

    def warn(self, kind: str, sentence: str) -> None:
        print(json.dumps({"alert": "warning", "kind": kind, "message": sentence}), file=sys.stderr, flush=True)

    def poll(self, status: Status) -> None:
        pass

    def holds(self, events: list[Event]) -> bool:
        return False

    def close(self) -> None:
        pass
