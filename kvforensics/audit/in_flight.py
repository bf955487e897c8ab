"""One request from sending to reply. With prefill and decode servers, this does a router's work."""

import threading
import time
from typing import Any

from kvforensics.audit import actions, bodies, http_client
from kvforensics.audit.api import answers, dialects
from kvforensics.audit.deployment import Deployment
from kvforensics.audit.http_client import JsonResponse, ServerAddress
from kvforensics.audit.late_operation import LateOperation
from kvforensics.audit.requests import ABORTED, REFUSED, SERVED, UNREACHABLE, AuditReply, AuditRequest

_DECODE_GRACE_SECONDS = 3.0  # after prefill has refused; decode would otherwise wait for minutes
_POLL_SECONDS = 0.002


class InFlightRequest:
    def __init__(self, deployment: Deployment, request: AuditRequest, stream: bool, previous_id: str | None) -> None:
        """`previous_id` is the server's id for the last turn of its conversation."""
        self._deployment = deployment
        self._request = request
        self._stream = stream or request.stream or request.aborts
        self._previous_id = previous_id
        self._prefill, self._answering = deployment.route(request)
        self._calls = {server: http_client.HttpCall(server) for server in (self._prefill, self._answering) if server}
        self._chunks = 0
        self._cancelled_as: str | None = None
        self._done = threading.Event()
        self._replied = False
        self.late = LateOperation(deployment.scratch, request.late) if request.late and deployment.scratch else None

    def run(self, its_round: list["InFlightRequest"]) -> AuditReply:
        request = self._request
        try:
            self._wait_for_turn(its_round)
            if request.action:
                return actions.perform(self._deployment, request)
            if self.late:
                others = [other for other in its_round if other is not self]
                self.late.arm(self._on_late, lambda: [None if other._replied else other._chunks for other in others])
            return self._exchange()
        finally:
            self._done.set()
            self._replied = True

    def _wait_for_turn(self, its_round: list["InFlightRequest"]) -> None:
        request = self._request
        earlier = its_round[: its_round.index(self)]
        awaited = [other for other in earlier if other._request.id == request.after]

        def must_wait() -> bool:
            leader_is_behind = bool(earlier) and not earlier[0]._has_streamed(request.joins_after_chunks or 0)
            return leader_is_behind or not all(other._has_made_way() for other in awaited)

        while must_wait() and not self._done.wait(_POLL_SECONDS):
            pass
        self._done.wait(request.delay)

    def _has_made_way(self) -> bool:
        return self._replied or bool(self.late and self.late.was_held and not self._request.abort_when_late)

    def _on_late(self) -> None:
        if self._request.abort_when_late:
            self.cancel(ABORTED)

    def _exchange(self) -> AuditReply:
        request = self._request
        dialect = self._deployment.dialect
        assert request.prompt is not None
        body = bodies.build(self._deployment, request, self._stream, self._previous_id)
        began = time.monotonic()
        if request.abort_after_seconds is not None:
            threading.Thread(
                target=self._cancel_after, args=(request.abort_after_seconds, ABORTED), daemon=True
            ).start()
        status, answer = self._send(body)
        self._done.set()
        if self._cancelled_as and dialect.abort_path:
            for address in self._calls:
                http_client.fetch(address, dialect.abort_path, {"rid": request.id})
        is_served = status == 200 and answers.is_answer(answer)
        return AuditReply(
            request,
            request.prompt,
            self._cancelled_as or (SERVED if is_served else REFUSED if status else UNREACHABLE),
            status,
            answers.text(answer) if is_served else answers.error_text(answer),
            answers.prompt_tokens(answer),
            time.monotonic() - began,
            answers.numbers(answer),
            answers.response_id(answer),
        )

    def _has_streamed(self, chunks: int) -> bool:
        """Also true once it has ended with fewer."""
        return self._chunks >= chunks or self._done.is_set()

    def cancel(self, outcome: str) -> None:
        if not self._done.is_set():
            self._cancelled_as = outcome
            self._done.set()
            for call in self._calls.values():
                call.disconnect()

    def _cancel_after(self, seconds: float, outcome: str) -> None:
        if not self._done.wait(seconds):
            self.cancel(outcome)

    def _send(self, body: dict[str, Any]) -> JsonResponse:
        if self._prefill is None:
            return self._post(self._answering, body)
        if self._deployment.dialect is dialects.SGLANG:
            return self._post_to_both(self._prefill, body | self._deployment.bootstrap_fields(self._prefill))
        remote = {"do_remote_decode": True, "do_remote_prefill": False}
        prefill_body = body | {"max_tokens": 1, "stream": False, "kv_transfer_params": remote}
        status, answer = self._post(self._prefill, prefill_body)
        if status != 200:
            return status, answer
        return self._post(self._answering, body | {"kv_transfer_params": answer.get("kv_transfer_params")})

    def _post_to_both(self, prefill: ServerAddress, body: dict[str, Any]) -> JsonResponse:
        """Decode's answer counts even if prefill refuses, as a router passes on whichever comes first."""

        def post_to_prefill() -> None:
            status, _ = self._post(prefill, body | {"stream": False})
            if status != 200:
                self._cancel_after(_DECODE_GRACE_SECONDS, REFUSED)

        thread = threading.Thread(target=post_to_prefill, daemon=True)
        thread.start()
        try:
            return self._post(self._answering, body)
        finally:
            thread.join(_DECODE_GRACE_SECONDS)
            if thread.is_alive():
                self.cancel(REFUSED)

    def _post(self, address: ServerAddress, body: dict[str, Any]) -> JsonResponse:
        path = self._deployment.endpoint_of(self._request).path
        try:
            with self._calls[address].open(path, body, self._request.id) as response:
                if not (body.get("stream") and response.status == 200):
                    return response.status, http_client.read_json(response)
                texts = []
                for chunk in http_client.read_events(response):
                    if answers.is_error(chunk):
                        return response.status, chunk
                    if "choices" not in chunk and not answers.text(chunk):  # such as the start of a message
                        continue
                    texts.append(answers.text(chunk))
                    self._chunks = len(texts)
                    if self._chunks == self._request.abort_after_chunks:
                        self.cancel(ABORTED)
                        break
                return response.status, {"choices": [{"text": "".join(texts)}]}
        except http_client.FAILURES:
            return 0, {}
