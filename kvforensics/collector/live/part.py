"""What the parts of `Live` have in common."""

from typing import NamedTuple

from kvforensics.collector.pipeline import PipelineObserver


class Status(NamedTuple):
    recording: bool
    engines: int
    backlog_bytes: int
    lag_seconds: float
    dropped: bool = False  # an engine's last frame did not fit in its ring, and no gap says so yet


class Part(PipelineObserver):
    def poll(self) -> None:
        """At every turn of the collector's loop. It must not wait."""

    def close(self) -> None:
        pass
