"""Guarded captures in which the test itself gives the guard's answers, so that it can place them anywhere."""

import time

from kvforensics.events.model import Event, Kind
from tests.collector.flight import Flight
from tests.scenes import A_HAS_LEFT, B, arrive, end, on, read, write

B_READS_A = [
    *A_HAS_LEFT,
    arrive("b", [*B, 25], "beta"),
    on("alloc", "b", 8, 13),
    write("b", 8, 13, step=1),
    {"event": "read", "pool": "kv", "request": "b", "at": 0, "slots": [[0, 4], [12, 13]], "step": 1},
]
B_LEAVES = [on("release", "b", 8, 13), end("b", "aborted")]
C_READS_THE_TAINT = [arrive("c", [*B, 25], "cedar"), on("share", "c", 8, 13), read("c", 8, 13), end("c")]


def output(name, outcome="stopped", reason="wrong-read", tokens=(0, 1), **info):
    """With `contained` it answers an order. Without, the guard acted on its own."""
    return {"event": "output", "name": name, "tokens": tokens, "info": {"outcome": outcome, "reason": reason, **info}}


STOP_B = output("b", contained=True)


class GuardedFlight(Flight):
    def __init__(self, folder, keep=None, key=None, guard="on", **source):
        super().__init__(folder, keep, key, source={"guard": guard, **source} if guard else source)

    def feed(self, events):
        for event in events:
            if isinstance(event, dict) and event["event"] == "output":
                self._store_output(event["name"], event["tokens"], event["info"])
            else:
                super().feed([event])
        return self

    def _store_output(self, name, tokens, info):
        """As `GuardServer` does."""
        event = Event(Kind.OUTPUT, at=tokens[0], stop=tokens[1], time=time.time(), info=dict(info))
        if "contained" in info:
            requests = self.pipeline.state.results.requests
            event.request = max((number for number in requests if requests[number].info["name"] == name), default=0)
        if event.request:
            event.source = self.source.number
        else:
            event.info["name"] = name
        self.pipeline.store(event)
        self.pipeline.upkeep()


def recorded(folder, events, **options):
    GuardedFlight(folder, **options).feed(events).close()
    return folder


def delivery(capture):
    """By reader: None if it is contained, or else why not."""
    return {finding["reader"]["request"]: finding["why_delivered"] for finding in capture.to_dict()["findings"]}
