"""On the rank that talks to the front end: what the scheduler sends about a request is held by the guard."""

import pickle
import threading
import weakref
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import partial
from http import HTTPStatus
from typing import Any

from sglang.srt.managers import io_struct

from kvforensics.engines.sglang.guard.rows import select_rows, token_counts
from kvforensics.events.settings import Settings
from kvforensics.probe.guard.output_guard import ERROR_MESSAGE, Output, OutputGuard
from kvforensics.probe.guard.requests import GuardedRequest
from kvforensics.probe.hooks import caller_locals

_ERROR = {"type": "abort", "message": ERROR_MESSAGE, "status_code": HTTPStatus.SERVICE_UNAVAILABLE, "err_type": None}


@dataclass
class Client:
    """A `GuardedRequest.address`."""

    http_worker_ipc: str | None  # which of several tokenizer workers waits for it
    next_turns: list[GuardedRequest] = field(default_factory=list)  # of its session; their prompts have its tokens
    has_ended: bool = False  # the scheduler is done with the request, or has been told to abort it
    has_sent_first_token: bool = False  # to a decode server, and it was counted then


class HeldOutputs:
    """Everything about a request leaves by the detokenizer's socket, so that it stays in order."""

    def __init__(self, settings: Settings, guard_id: str, ranks: int, socket: Any) -> None:
        self.socket_lock = threading.Lock()  # zmq's sockets are not thread-safe
        self.requests: weakref.WeakKeyDictionary[Any, GuardedRequest] = weakref.WeakKeyDictionary()  # by `Req`
        self._last_batch: tuple[list[Any], list[GuardedRequest]] = [], []
        self._turns: weakref.WeakKeyDictionary[Any, dict[str, GuardedRequest]] = weakref.WeakKeyDictionary()
        self._socket = socket
        self.guard = OutputGuard(settings, guard_id, ranks, self._send_error)

    def request_of(self, req: Any, last_fence: int) -> GuardedRequest:
        request = self.requests.get(req)
        if request is None:
            request = self.guard.add_request(str(req.rid), last_fence, Client(req.http_worker_ipc))
            self.requests[req] = request
            if req.session is not None:
                self._add_turn(req.session, request)
        return request

    def requests_of(self, reqs: list[Any], last_fence: int) -> list[GuardedRequest]:
        """Most steps have the last one's batch."""
        if reqs != self._last_batch[0]:
            self._last_batch = reqs, [self.request_of(req, last_fence) for req in reqs]
        return self._last_batch[1]

    def _add_turn(self, session: Any, request: GuardedRequest) -> None:
        """A turn's prompt has the tokens of the turn that it continues, even those that were withheld."""
        turns = self._turns.setdefault(session, {})
        earlier = list(turns.values())
        if not session.streaming and (arrival := caller_locals("handle_generate_request")):
            continued = turns.get(arrival["recv_req"].session_params.rid)
            earlier = [continued] if continued else []
        turns[request.request_id] = request
        for turn in earlier:
            if not turn.is_done:
                turn.address.next_turns.append(request)
            if turn.stop_reason:
                self.guard.stop(request, turn.stop_reason)
                return

    def hold_abort(self, abort: Any, request: GuardedRequest, fence: int) -> None:
        request.address.has_ended = True
        self._last_batch = [], []  # the recorder learns of a dropped `Req` when it is collected
        if request.stop_reason:
            return
        abort.http_worker_ipc = abort.http_worker_ipc or request.address.http_worker_ipc
        self._hold(abort, [request], [0], fence, is_last=True)

    def hold_batch(self, output: Any, requests: list[GuardedRequest], step_fence: int, last_fence: int) -> None:
        """A request's last row waits for `last_fence`, which follows the fingerprints of the KV that it released."""
        counts = token_counts(output)
        last_rows = [row for row, reason in enumerate(output.finished_reasons) if reason is not None]
        if last_rows:  # a finished `Req` may hold much memory
            self._last_batch = [], []
        for row in last_rows:
            client = requests[row].address
            client.has_ended = True
            if client.has_sent_first_token:  # a prefill server's own reply repeats it
                counts[row] = 0
        if len(last_rows) in (0, len(requests)):
            self._hold(output, requests, counts, last_fence if last_rows else step_fence, bool(last_rows))
            return
        other_rows = [row for row, reason in enumerate(output.finished_reasons) if reason is None]
        for rows, fence in ((other_rows, step_fence), (last_rows, last_fence)):
            part = select_rows(output, rows)
            self._hold(part, [requests[row] for row in rows], [counts[row] for row in rows], fence, rows is last_rows)

    def _hold(self, message: Any, requests: list[GuardedRequest], counts: list[int], fence: int, is_last: bool) -> None:
        # Pickled now, as it refers to lists that the scheduler goes on changing.
        send = partial(self._release, pickle.dumps(message, pickle.HIGHEST_PROTOCOL), requests)
        self.guard.hold(Output(fence, requests, counts, requests if is_last else (), send))

    def _release(self, pickled: bytes, requests: list[GuardedRequest], stopped: Collection[GuardedRequest]) -> None:
        if stopped:
            if rows := [row for row, request in enumerate(requests) if request not in stopped]:
                self._send(select_rows(pickle.loads(pickled), rows))
        elif io_struct._USE_PICKLE_IPC:
            with self.socket_lock:
                self._socket.send(pickled)
        else:
            self._send(pickle.loads(pickled))

    def _send_error(self, request: GuardedRequest) -> None:
        worker = request.address.http_worker_ipc
        self._send(io_struct.AbortReq(rid=request.request_id, http_worker_ipc=worker, finished_reason=_ERROR))
        for turn in request.address.next_turns:
            self.guard.stop(turn, request.stop_reason)

    def _send(self, message: Any) -> None:
        with self.socket_lock:
            io_struct.sock_send(self._socket, message)
