"""One request from sending to reply. With prefill and decode servers, this does a router's work."""

import threading
import time
from typing import Any

from kvforensics.audit import dialects, http_client
from kvforensics.audit.deployment import Deployment
from kvforensics.audit.http_client import JsonResponse, ServerAddress
from kvforensics.audit.requests import ABORTED, REFUSED, SERVED, UNREACHABLE, AuditReply, AuditRequest

_PATH = "/v1/completions"
_DECODE_GRACE_SECONDS = 3.0  # after prefill has refused; decode would otherwise wait for minutes


class InFlightRequest:
    def __init__(
        self,
        deployment: Deployment,
        request: AuditRequest,
        leader: "InFlightRequest | None" = None,
        stream: bool = False,
    ) -> None:
        """`leader` is the round's first request, whose streamed chunks `joins_after_chunks` counts."""
        self._deployment = deployment
        self._request = request
        self._leader = leader
        self._stream = stream or request.aborts
        self._prefill, self._answering = deployment.route(request)
        self._calls = {server: http_client.HttpCall(server) for server in (self._prefill, self._answering) if server}
        self._chunks = 0
        self._cancelled_as: str | None = None
        self._done = threading.Event()

    def run(self) -> AuditReply:
        request = self._request
        dialect = self._deployment.dialect
        assert request.prompt is not None
        while self._leader and not self._leader.has_streamed(request.joins_after_chunks or 0):
            if self._done.wait(0.002):
                break
        self._done.wait(request.delay)
        began = time.monotonic()
        if request.abort_after_seconds is not None:
            threading.Thread(
                target=self._cancel_after, args=(request.abort_after_seconds, ABORTED), daemon=True
            ).start()
        try:
            status, answer = self._send(dialect.body(request, self._deployment.model, self._stream))
        finally:
            self._done.set()
        if self._cancelled_as and dialect.abort_path:
            for address in self._calls:
                http_client.fetch(address, dialect.abort_path, {"rid": request.id})
        if status == 200 and isinstance(answer.get("choices"), list):
            outcome = SERVED
            text = _answer_text(answer)
        else:
            outcome = REFUSED if status else UNREACHABLE
            text = _error_text(answer)
        seconds = time.monotonic() - began
        outcome = self._cancelled_as or outcome
        return AuditReply(request, request.prompt, outcome, status, text, _prompt_tokens(answer), seconds)

    def has_streamed(self, chunks: int) -> bool:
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
        try:
            with self._calls[address].open(_PATH, body, self._request.id) as response:
                if not (body.get("stream") and response.status == 200):
                    return response.status, http_client.read_json(response)
                texts = []
                for chunk in http_client.read_events(response):
                    if "choices" not in chunk:
                        return response.status, chunk
                    texts.append(_answer_text(chunk))
                    self._chunks = len(texts)
                    if self._chunks == self._request.abort_after_chunks:
                        self.cancel(ABORTED)
                        break
                return response.status, {"choices": [{"text": "".join(texts)}]}
        except http_client.FAILURES:
            return 0, {}


def _answer_text(answer: dict[str, Any]) -> str:
    choices = answer["choices"] if isinstance(answer["choices"], list) else []
    return "\n".join(str(choice.get("text") or "") for choice in choices if isinstance(choice, dict))


def _error_text(answer: dict[str, Any]) -> str:
    error = answer.get("error") or answer
    if isinstance(error, dict):
        error = error.get("message") or error.get("detail") or ""
    return str(error)[:300]


def _prompt_tokens(answer: dict[str, Any]) -> int | None:
    match answer:
        case {"usage": {"prompt_tokens": int(tokens)}}:
            return tokens
    return None
