"""What the parts of `Live` have in common."""

from typing import NamedTuple

from kvforensics.collector.ledger import Observer


class Status(NamedTuple):
    recording: bool
    engines: int
    backlog_bytes: int
    lag_seconds: float


class Part(Observer):
    def poll(self) -> None:
        """At every turn of the collector's loop. It must not wait."""

    def close(self) -> None:
        pass
