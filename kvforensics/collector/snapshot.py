"""`kvforensics snapshot`: ask engines, through their collector, for one step, and write what they send.

A wish names the socket to send to (`snapshot`), the `engine`, its numbers for the `requests`, whether `all` in the step
are wanted, and the `most` bytes. Ranks that must agree on the step share a `group`, and wait until `not_before`.
"""

import contextlib
import re
import secrets
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from kvforensics.collector import directories
from kvforensics.collector.control import ControlClient, Message
from kvforensics.collector.snapshot_writer import SnapshotWriter
from kvforensics.errors import BadInput
from kvforensics.events.request_ids import spellings
from kvforensics.events.settings import RECONNECT_SECONDS

_LOOK_SECONDS = 0.05
_RANK_SECONDS = 2.0  # after which a missing rank is taken to be on another host
_MAX_WISHED = 8192  # a wish must fit in one message
# What vLLM adds to an id: the number of a prompt or a sample, and a random suffix.
_DECORATED = r"(\d+_)?{}([-_]\d+)?(-[0-9a-f]{{8}})?"


class SnapshotResult(NamedTuple):
    steps: list[int]
    requests: list[str]
    absent: list[str]  # live, but not in the step
    tensor_bytes: int
    lacks_ranks: bool


def _ids(request: Message) -> set[str]:
    return {request["name"], request.get("client_id") or request["name"], *request.get("aliases", ())}


def _matches(engines: list[Message], name: str) -> set[str]:
    """The engines' own names for it, and for all that serve the same response."""
    requests = [(request, engine["info"].get("engine")) for engine in engines for request in engine["requests"]]
    pattern = re.compile(_DECORATED.format(re.escape(name)))
    found = (
        [request for request, _ in requests if name in _ids(request)]
        or [request for request, _ in requests if name in spellings(*_ids(request))]
        or [request for request, engine in requests if engine == "vllm" and pattern.fullmatch(request["name"])]
    )
    responses = {request["response"] for request in found if "response" in request}
    siblings = [request for request, _ in requests if request.get("response") in responses]
    return {request["name"] for request in found + siblings}


def _server(engine: Message) -> str:
    return str(engine["info"].get("server", engine["number"]))


class _Session:
    def __init__(self, remote: ControlClient, name: str, chosen: list[str], most: int, seconds: float) -> None:
        self._remote, self._name, self._chosen, self._most = remote, name, chosen, most
        self._seconds, self._deadline = seconds, time.monotonic() + seconds
        self._standby = self.lacks_ranks = False
        self.wished: dict[int, Message] = {}  # by engine: as it was seen then, with only the requests wanted

    def _look(self) -> list[Message]:
        reply = self._remote.ask("look")
        self._standby, engines = reply["standby"], reply["engines"]
        if engines and all(each["info"].get("engine") == "Recorder" for each in engines):
            raise BadInput("a Recorder has no cache to read; snapshots are of Transformers, SGLang and vLLM")
        return [each for each in engines if each["info"].get("engine") != "Recorder"]

    def _busy_ranks(self, engines: list[Message]) -> list[list[Message]]:
        """By server. Empty until every chosen request is live, on all ranks that are here."""
        names = [_matches(engines, name) for name in self._chosen]
        wanted, servers = set().union(*names), defaultdict(list)
        for engine in engines:
            requests = [each for each in engine["requests"] if not names or each["name"] in wanted]
            servers[_server(engine)].append(engine | {"requests": requests})
        busy = [ranks for ranks in servers.values() if any(rank["requests"] for rank in ranks)]
        counts = [{len(rank["requests"]) if names else bool(rank["requests"]) for rank in ranks} for ranks in busy]
        return busy if all(names) and all(len(each) == 1 for each in counts) else []

    def wish(self) -> None:
        joined, changed = 0, 0.0
        while True:
            if len(engines := self._look()) != joined:
                joined, changed = len(engines), time.monotonic()
            servers = self._busy_ranks(engines)
            # Others may be about to join.
            self.lacks_ranks = any(len(ranks) < ranks[0]["info"].get("ranks", 1) for ranks in servers)
            patience = _RANK_SECONDS if self.lacks_ranks else 2 * RECONNECT_SECONDS * self._standby
            if servers and time.monotonic() >= changed + patience:
                break
            if time.monotonic() > self._deadline:
                missing = [name for name in self._chosen if not _matches(engines, name)]
                raise self._idle(missing if any(engine["requests"] for engine in engines) else [])
            time.sleep(_LOOK_SECONDS)
        common = {"snapshot": self._name, "all": not self._chosen, "most": self._most // sum(map(len, servers))}
        for index, ranks in enumerate(servers):
            # By then each rank has heard.
            not_before = (time.time() + 2 * RECONNECT_SECONDS) * (len(ranks) > 1)
            together = {"group": f"-{index}" * (len(ranks) > 1), "not_before": not_before}
            for rank in ranks:
                self.wished[rank["number"]] = rank
                numbers = [each["number"] for each in rank["requests"][:_MAX_WISHED]]
                its = {"engine": rank["number"], "requests": numbers, "ranks": rank["info"].get("ranks", 1)}
                self._remote.ask("tell", **common, **together, **its)

    def _idle(self, missing: list[str]) -> BadInput:
        waited = f"within {self._seconds:g} s"
        if missing:
            return BadInput(f"no live request had the id {missing[0]!r} {waited}; give one that is running, or none")
        what = "with all those requests" if self.wished and self._chosen else "for any request"
        return BadInput(f"no engine ran a step {what} {waited}; try while it serves, or raise --timeout")

    def collect(self, darkroom: SnapshotWriter) -> None:
        while True:
            # Asked first: an engine begins to send before it says that a request has ended.
            engines = {each["number"]: each for each in self._look()}
            darkroom.work(_LOOK_SECONDS, [*self.wished.values(), *engines.values()])
            begun = {_server(self.wished[number]) for number in darkroom.steps}
            awaited = False
            for number in self.wished.keys() - darkroom.steps.keys():
                live = {each["number"] for each in engines.get(number, {}).get("requests", ())}
                ended = [each["name"] for each in self.wished[number]["requests"] if each["number"] not in live]
                if self._chosen and ended:
                    raise BadInput(f"request {ended[0]!r} ended before a step had all that were chosen; choose others")
                awaited |= bool(live) or _server(self.wished[number]) in begun
            if darkroom.steps and not awaited and not darkroom.receiving:
                break
            if time.monotonic() > self._deadline and not darkroom.receiving:
                raise self._idle([])
        for server in begun:
            if len({step for number, step in darkroom.steps.items() if _server(self.wished[number]) == server}) > 1:
                raise BadInput("the ranks took different steps, so nothing is kept; try again")


def _remove(private: Path, name: str) -> None:
    """The socket, and the steps that ranks agreed on."""
    for each in private.glob(f"{name}*"):
        each.unlink()


def take(folder: Path, output: Path, chosen: list[str], most: int, seconds: float) -> SnapshotResult:
    with contextlib.ExitStack() as undo:
        remote = undo.enter_context(contextlib.closing(ControlClient(folder)))
        private, name = Path(remote.path).parent, f"s{secrets.token_hex(4)}"
        undo.callback(_remove, private, name)
        listener = undo.enter_context(directories.listen(str(private / name)))
        darkroom = undo.enter_context(SnapshotWriter(output, listener))
        session = _Session(remote, name, chosen, most, seconds)
        session.wish()
        session.collect(darkroom)
        # Before the capture is closed, which takes a while: the engines may go back to standby.
        remote.close()
        absent = [name for name in darkroom.declared if name not in darkroom.listed]
        steps = sorted(set(darkroom.steps.values()))
        return SnapshotResult(steps, list(darkroom.listed), absent, darkroom.tensor_bytes, session.lacks_ranks)
