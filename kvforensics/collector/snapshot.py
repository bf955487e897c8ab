"""`kvforensics snapshot`: asks engines, through their collector, for the block tables and KV of one step."""

import contextlib
import secrets
import time
from collections import defaultdict
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from kvforensics.collector import directories
from kvforensics.collector.control import ControlClient, Message
from kvforensics.collector.snapshot_writer import ConnectedEngine, SnapshotWriter
from kvforensics.errors import BadInput
from kvforensics.events.request_ids import is_vllm_variant, spellings
from kvforensics.events.settings import RECONNECT_SECONDS

_POLL_SECONDS = 0.05
_RANK_WAIT_SECONDS = 2.0  # after this, a missing rank is assumed to be on another host
_MAX_REQUESTS = 8192  # a SnapshotRequest must fit in one socket message


@dataclass(frozen=True)
class SnapshotRequest:
    """What one probe is sent. The fields' names are the message's keys."""

    snapshot: str  # the name of the socket to send the step to
    engine: int  # the collector's number for this probe
    requests: list[int]  # the probe's numbers for the requests
    all: bool  # save every request in the step
    most: int  # refuse to copy more bytes of KV than this
    ranks: int
    group: str  # the same for all ranks that must agree on a step, and empty for a lone rank
    not_before: float  # a Unix time by which all of the group have the request


@dataclass(frozen=True)
class SnapshotResult:
    steps: list[int]
    requests: list[str]
    absent: list[str]  # in flight, but not in the step
    tensor_bytes: int
    lacks_ranks: bool


def _known_ids(request: Message) -> set[str]:
    return {request["name"], request.get("client_id") or request["name"], *request.get("aliases", ())}


def _engine_ids(engines: list[ConnectedEngine], given_id: str) -> set[str]:
    """The engines' own ids for a request, and for all others that serve the same response."""
    requests = [request for engine in engines for request in engine.requests]
    vllm_requests = [request for engine in engines if engine.name == "vllm" for request in engine.requests]
    matches = (
        [request for request in requests if given_id in _known_ids(request)]
        or [request for request in requests if given_id in spellings(*_known_ids(request))]
        or [request for request in vllm_requests if is_vllm_variant(request["name"], given_id)]
    )
    responses = {request["response"] for request in matches if "response" in request}
    siblings = [request for request in requests if request.get("response") in responses]
    return {request["name"] for request in matches + siblings}


class _SnapshotSession:
    def __init__(self, control: ControlClient, chosen_ids: list[str], timeout: float) -> None:
        self.lacks_ranks = False
        self._control = control
        self._chosen_ids = chosen_ids
        self._timeout = timeout
        self._deadline = time.monotonic() + timeout
        self._on_standby = False
        self._asked: dict[int, ConnectedEngine] = {}  # by number, each with only the requests that were asked for

    def _list_engines(self) -> list[ConnectedEngine]:
        reply = self._control.ask("look")
        self._on_standby = reply["standby"]
        engines = [ConnectedEngine(**fields) for fields in reply["engines"]]
        with_cache = [engine for engine in engines if engine.name != "Recorder"]
        if engines and not with_cache:
            raise BadInput("a Recorder has no cache to read; snapshots are of Transformers, SGLang and vLLM")
        return with_cache

    def _ready_servers(self, engines: list[ConnectedEngine]) -> list[list[ConnectedEngine]]:
        """The ranks of each busy server. Empty until every chosen request is in flight on all connected ranks."""
        matches = [_engine_ids(engines, given_id) for given_id in self._chosen_ids]
        if not all(matches):
            return []
        wanted = set().union(*matches)
        servers = defaultdict(list)
        for engine in engines:
            requests = [request for request in engine.requests if not wanted or request["name"] in wanted]
            servers[engine.server].append(replace(engine, requests=requests))
        busy = [ranks for ranks in servers.values() if any(rank.requests for rank in ranks)]
        for ranks in busy:
            counts = {len(rank.requests) for rank in ranks}
            if 0 in counts or (wanted and len(counts) > 1):
                return []
        return busy

    def _wait_for_servers(self) -> list[list[ConnectedEngine]]:
        engine_count = 0
        changed_at = 0.0
        while True:
            engines = self._list_engines()
            if len(engines) != engine_count:
                engine_count = len(engines)
                changed_at = time.monotonic()
            servers = self._ready_servers(engines)
            self.lacks_ranks = any(len(ranks) < ranks[0].rank_count for ranks in servers)
            # More engines may be about to connect.
            settle_seconds = 2 * RECONNECT_SECONDS if self._on_standby else 0
            if self.lacks_ranks:
                settle_seconds = _RANK_WAIT_SECONDS
            if servers and time.monotonic() >= changed_at + settle_seconds:
                return servers
            if time.monotonic() > self._deadline:
                missing = [given_id for given_id in self._chosen_ids if not _engine_ids(engines, given_id)]
                raise self._timeout_error(missing if any(engine.requests for engine in engines) else [])
            time.sleep(_POLL_SECONDS)

    def send_requests(self, socket_name: str, max_bytes: int) -> None:
        servers = self._wait_for_servers()
        for index, ranks in enumerate(servers):
            not_before = time.time() + 2 * RECONNECT_SECONDS if len(ranks) > 1 else 0.0
            for rank in ranks:
                self._asked[rank.number] = rank
                snapshot_request = SnapshotRequest(
                    snapshot=socket_name,
                    engine=rank.number,
                    requests=[request["number"] for request in rank.requests[:_MAX_REQUESTS]],
                    all=not self._chosen_ids,
                    most=max_bytes // sum(map(len, servers)),
                    ranks=rank.rank_count,
                    group=f"-{index}" if len(ranks) > 1 else "",
                    not_before=not_before,
                )
                self._control.ask("tell", **asdict(snapshot_request))

    def _timeout_error(self, missing: list[str]) -> BadInput:
        waited = f"within {self._timeout:g} s"
        if missing:
            return BadInput(f"no live request had the id {missing[0]!r} {waited}; give one that is running, or none")
        what = "with all those requests" if self._asked and self._chosen_ids else "for any request"
        return BadInput(f"no engine ran a step {what} {waited}; try while it serves, or raise --timeout")

    def receive(self, writer: SnapshotWriter) -> None:
        while True:
            # List first: an engine starts sending its step before it reports that a request has ended.
            engines = self._list_engines()
            writer.receive(_POLL_SECONDS, [*self._asked.values(), *engines])
            steps_by_server = defaultdict(set)
            for number, step in writer.steps.items():
                steps_by_server[self._asked[number].server].add(step)
            in_flight = {engine.number: {request["number"] for request in engine.requests} for engine in engines}
            more_expected = False
            for number in self._asked.keys() - writer.steps.keys():
                engine = self._asked[number]
                running = in_flight.get(number, set())
                ended = [request["name"] for request in engine.requests if request["number"] not in running]
                if self._chosen_ids and ended:
                    raise BadInput(f"request {ended[0]!r} ended before a step had all that were chosen; choose others")
                more_expected |= bool(running) or engine.server in steps_by_server
            if writer.steps and not more_expected and not writer.probes:
                break
            if time.monotonic() > self._deadline and not writer.probes:
                raise self._timeout_error([])
        if any(len(steps) > 1 for steps in steps_by_server.values()):
            raise BadInput("the ranks took different steps, so nothing is kept; try again")


def _remove_files(socket_folder: Path, socket_name: str) -> None:
    """Remove the socket, and the links through which ranks agreed on a step."""
    for path in socket_folder.glob(f"{socket_name}*"):
        path.unlink()


def take(folder: Path, output: Path, chosen_ids: list[str], max_bytes: int, seconds: float) -> SnapshotResult:
    """Write a snapshot of the engines that record into `folder`. With no `chosen_ids`, it has the whole step."""
    with contextlib.ExitStack() as cleanup:
        control = cleanup.enter_context(contextlib.closing(ControlClient(folder)))
        socket_folder = Path(control.path).parent
        socket_name = f"s{secrets.token_hex(4)}"
        cleanup.callback(_remove_files, socket_folder, socket_name)
        listener = cleanup.enter_context(directories.listen(str(socket_folder / socket_name)))
        writer = cleanup.enter_context(SnapshotWriter(output, listener))
        session = _SnapshotSession(control, chosen_ids, seconds)
        session.send_requests(socket_name, max_bytes)
        session.receive(writer)
        # Let the engines return to standby now, as closing the capture takes a while.
        control.close()
        absent = [request_id for request_id in writer.declared_ids if request_id not in writer.saved_ids]
        steps = sorted(set(writer.steps.values()))
        return SnapshotResult(steps, list(writer.saved_ids), absent, writer.tensor_bytes, session.lacks_ranks)
