"""One ask's way through the servers. With prefill and decode servers this is the router's part."""

import threading
import time
from typing import Any

from kvforensics.audit import dialects, http_client
from kvforensics.audit.deployment import Deployment
from kvforensics.audit.http_client import ServerAddress
from kvforensics.audit.requests import ABORTED, REFUSED, SERVED, UNREACHABLE, AuditReply, AuditRequest

_PATH = "/v1/completions"
_AFTER_PREFILL_REFUSED = 3.0  # seconds for which decode may still answer; it would else wait for minutes


class InFlightRequest:
    def __init__(
        self, deployment: Deployment, ask: AuditRequest, leader: "InFlightRequest | None", leads: bool
    ) -> None:
        """One that `leads` is streamed, so that others can tell when to join it."""
        assert ask.prompt is not None
        self._deployment, self._ask, self._prompt = deployment, ask, ask.prompt
        self._leader, self._streams, self._chunks = leader, leads or ask.aborts, 0
        self._prefill, self._answering = deployment.route(ask)
        self._calls = {address: http_client.Call(address) for address in (self._prefill, self._answering) if address}
        self._given_up: str | None = None
        self._over = threading.Event()

    def run(self) -> AuditReply:
        while (
            self._leader and self._leader._is_before(self._ask.joins_after_chunks or 0) and not self._over.wait(0.002)
        ):
            pass
        self._over.wait(self._ask.delay)
        began, seconds = time.monotonic(), self._ask.abort_after_seconds
        if seconds is not None:
            threading.Thread(target=self._give_up_after, args=(seconds, ABORTED), daemon=True).start()
        try:
            status, answer = self._routed(
                self._deployment.dialect.body(self._ask, self._prompt, self._deployment.model, self._streams)
            )
        finally:
            self._over.set()
        if self._given_up and (path := self._deployment.dialect.abort_path):
            for address in self._calls:
                http_client.fetch(address, path, {"rid": self._ask.id})
        served = status == 200 and isinstance(answer.get("choices"), list)
        outcome = self._given_up or (SERVED if served else REFUSED if status else UNREACHABLE)
        usage = answer.get("usage")
        tokens = usage.get("prompt_tokens") if isinstance(usage, dict) else None
        return AuditReply(
            self._ask,
            self._prompt,
            outcome,
            status,
            _text(answer) if served else _complaint(answer),
            tokens if isinstance(tokens, int) else None,
            time.monotonic() - began,
        )

    def _is_before(self, chunks: int) -> bool:
        return self._chunks < chunks and not self._over.is_set()

    def give_up(self, why: str) -> None:
        if not self._over.is_set():
            self._given_up = why
            self._over.set()
            for call in self._calls.values():
                call.hang_up()

    def _give_up_after(self, seconds: float, why: str) -> None:
        if not self._over.wait(seconds):
            self.give_up(why)

    def _routed(self, body: dict[str, Any]) -> tuple[int, dict[str, Any]]:
        if self._prefill is None:
            return self._post(self._answering, body)
        if self._deployment.dialect is dialects.SGLANG:
            return self._to_both(self._prefill, body | self._deployment.meeting(self._prefill))
        remote = {"do_remote_decode": True, "do_remote_prefill": False}
        first = body | {"max_tokens": 1, "stream": False, "kv_transfer_params": remote}
        status, answer = self._post(self._prefill, first)
        if status != 200:
            return status, answer
        return self._post(self._answering, body | {"kv_transfer_params": answer.get("kv_transfer_params")})

    def _to_both(self, prefill: ServerAddress, body: dict[str, Any]) -> tuple[int, dict[str, Any]]:
        """Decode's answer counts even where prefill refuses: a router passes on whichever comes first."""

        def to_prefill() -> None:
            if self._post(prefill, body | {"stream": False})[0] != 200:
                self._give_up_after(_AFTER_PREFILL_REFUSED, REFUSED)

        thread = threading.Thread(target=to_prefill, daemon=True)
        thread.start()
        try:
            return self._post(self._answering, body)
        finally:
            thread.join(_AFTER_PREFILL_REFUSED)
            if thread.is_alive():
                self.give_up(REFUSED)

    def _post(self, address: ServerAddress, body: dict[str, Any]) -> tuple[int, dict[str, Any]]:
        try:
            with self._calls[address].open(_PATH, body, self._ask.id) as response:
                if not (body.get("stream") and response.status == 200):
                    return response.status, http_client.whole(response)
                texts = []
                for chunk in http_client.chunks(response):
                    if "choices" not in chunk:
                        return response.status, chunk
                    texts.append(_text(chunk))
                    self._chunks = len(texts)
                    if self._chunks == self._ask.abort_after_chunks:
                        self.give_up(ABORTED)
                        break
                return response.status, {"choices": [{"text": "".join(texts)}]}
        except http_client.FAILURES:
            return 0, {}


def _text(answer: dict[str, Any]) -> str:
    choices = answer["choices"] if isinstance(answer["choices"], list) else []
    return "\n".join(str(each.get("text") or "") for each in choices if isinstance(each, dict))


def _complaint(answer: dict[str, Any]) -> str:
    error = answer.get("error") or answer
    return str(error.get("message") or error.get("detail") or "" if isinstance(error, dict) else error)[:300]
