"""Sends one request at a time within the budget, retries with patience, and stops when the server is in trouble."""

import secrets
import socket
import ssl
import time
from typing import Any

import kvforensics
from kvforensics.api_audit.budget import LIMIT_SLACK, TEMPLATE_TOKENS, Budget, Clock, Stop, worst_case
from kvforensics.api_audit.options import API_PATHS, ApiAuditOptions, Tenant
from kvforensics.api_audit.requests import Attempt, Request, RequestFormat, Role
from kvforensics.api_audit.responses import Response, read_response
from kvforensics.audit.http_client import FAILURES, HttpCall
from kvforensics.errors import cause_of

MAX_FAILURES_IN_A_ROW = 3
MAX_FAILURES = 10  # in all, without the 429s
_BACKOFF_SECONDS = 10.0  # doubled with each failure in a row
_MAX_RETRY_AFTER = 300.0
_TIMED_OUT = "a request timed out; check the URL, and raise --timeout if the server is only slow"


def _connection_failure(error: Exception) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return "its certificate is not trusted (SSL_CERT_FILE can name your own authority)"
    if isinstance(error, ssl.SSLError):
        return "TLS failed"
    if isinstance(error, socket.gaierror):
        return "its host name is unknown"
    return cause_of(error)


def describe(response: Response) -> str:
    if response.status == 200 and not response.failure:
        return "status 200, with an error or no completion"
    return response.failure or f"status {response.status}"


def _is_refusal(response: Response) -> bool:
    """The server turned the request down, and did no work on it."""
    return 400 <= response.status < 500 and response.status != 408


class Client:
    def __init__(self, options: ApiAuditOptions, clock: Clock) -> None:
        self.budget = Budget(options.limits, clock)
        self.attempts: list[Attempt] = []
        self._options = options
        self._clock = clock
        self._run_id = secrets.token_hex(4)
        self._markers: list[str] = []
        self._template_tokens = TEMPLATE_TOKENS
        self._failures = 0
        self._failures_in_a_row = 0

    def context_length(self) -> int | None:
        """As the list of models gives it. Many servers have no such list, or keep it from some keys."""
        self.budget.reserve(0)
        response = self._exchange(self._options.tenants[0], "/models", None)
        if response.timed_out:
            raise Stop(_TIMED_OUT)
        self._honour_retry_after(response)
        return response.context_length

    def send(self, request: Request, request_format: RequestFormat) -> Response:
        """Returns once it is served or refused for good."""
        may_hit_itself = False
        while True:
            response = self._attempt(request, request_format, may_hit_itself)
            self._stop_if_hopeless(request.tenant, response)
            is_final = _is_refusal(response) and response.status != 429
            # A refusal in the set-up only tells which fields the server takes.
            chokes_on_salt = response.status == 500 and request.salt is not None and self._failures_in_a_row > 0
            if response.served or (request.role == Role.SETUP and (is_final or chokes_on_salt)):
                self._failures_in_a_row = 0
                return response
            self._back_off(response)
            if is_final:
                return response
            may_hit_itself |= response.status != 429

    def _attempt(self, request: Request, request_format: RequestFormat, may_hit_itself: bool) -> Response:
        options = self._options
        text = request.prompt.text(request_format.api)
        reserved = worst_case(text, options.answer_tokens, self._template_tokens)
        self.budget.reserve(reserved)
        if request.prompt.marker and request.prompt.marker not in self._markers:
            self._markers.append(request.prompt.marker)
        sent_at = time.time()
        body = request_format.body(request, options.model, options.answer_tokens)
        response = self._exchange(request.tenant, API_PATHS[request_format.api], body)
        self.attempts.append(Attempt(self._request_id(), sent_at, request, text, response, may_hit_itself))
        usage = response.usage
        if usage.prompt_tokens is not None and response.served:
            completion_tokens = options.answer_tokens if usage.completion_tokens is None else usage.completion_tokens
            self.budget.settle(reserved, usage.prompt_tokens + completion_tokens)
            self._template_tokens = max(self._template_tokens, usage.prompt_tokens - len(text.split()))
        elif _is_refusal(response):
            self.budget.settle(reserved, len(text.split()))
        return response

    def _request_id(self) -> str:
        return f"kvf-{self._run_id}-{self.budget.requests}"

    def _exchange(self, tenant: Tenant, path: str, body: dict[str, Any] | None) -> Response:
        options = self._options
        headers = {"User-Agent": f"kvforensics/{kvforensics.__version__} audit-api"}
        if tenant.key:
            headers["Authorization"] = f"Bearer {tenant.key}"
        start = self._clock.now()
        try:
            with HttpCall(options.address, options.timeout, headers).open(path, body, self._request_id()) as response:
                return read_response(
                    response, self._markers, options.model, lambda: self._clock.now() - start, options.timeout
                )
        except FAILURES as error:
            return Response(0, failure=_connection_failure(error), timed_out=isinstance(error, TimeoutError))

    def _stop_if_hopeless(self, tenant: Tenant, response: Response) -> None:
        status = response.status
        if response.timed_out:
            # The server may still be at work on it, so another request would be a second one in flight.
            raise Stop(_TIMED_OUT)
        if not status and not any(each.response.status for each in self.attempts):
            raise Stop(f"it gave no HTTP response ({response.failure}); check the URL")
        if status == 403 and any(each.response.served and each.request.tenant == tenant for each in self.attempts):
            raise Stop(
                f"{tenant.name} was served, and then refused with status 403; "
                "ask the provider whether a content filter or a limit on that key did it"
            )
        if status in (401, 403):
            raise Stop(
                f"{tenant.name} was refused with status {status}; put a key for this model in {tenant.key_variable}"
            )
        if status == 402:
            raise Stop(f"{tenant.name} was refused with status 402; check the credit of {tenant.key_variable}")
        if 300 <= status < 400:
            raise Stop(f"the server redirects (status {status}), and no redirect is followed; give the final URL")
        limit = self._options.answer_tokens
        if (tokens := response.usage.completion_tokens or 0) > limit + LIMIT_SLACK:
            raise Stop(
                f"an answer had {tokens:,} tokens despite a limit of {limit:,}, so the budget cannot be kept; "
                "set --answer-tokens above what this model writes"
            )

    def _honour_retry_after(self, response: Response) -> None:
        if (response.retry_after or 0) > _MAX_RETRY_AFTER:
            raise Stop(f"the server asked for a pause of over {_MAX_RETRY_AFTER:g} s; try again later")
        self.budget.pause(response.retry_after or 0)

    def _back_off(self, response: Response) -> None:
        self._failures_in_a_row += 1
        if response.status == 429:
            self.budget.slow_down()
            advice = "lower --rate, or check the key's quota"
        else:
            self._failures += 1
            may_be_too_long = response.status in (400, 413, 422)
            advice = "try fewer --prompt-words" if may_be_too_long else "check the URL and the server's health"
        if self._failures_in_a_row >= MAX_FAILURES_IN_A_ROW:
            raise Stop(f"{MAX_FAILURES_IN_A_ROW} requests in a row failed (the last: {describe(response)}); {advice}")
        if self._failures >= MAX_FAILURES:
            raise Stop(f"{MAX_FAILURES} requests failed (the last: {describe(response)}); {advice}")
        self._honour_retry_after(response)
        if response.retry_after is None:
            self.budget.pause(_BACKOFF_SECONDS * 2 ** (self._failures_in_a_row - 1))
