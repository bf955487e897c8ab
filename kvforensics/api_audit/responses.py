"""Reduces a response to numbers and matches of our own words.

An answer, an error or a header may hold a stranger's leaked text. None of it leaves this module.
"""

import contextlib
import email.utils
import hashlib
import http.client
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from kvforensics.api_audit.markers import MarkerMatch, find_markers
from kvforensics.api_audit.usage import Usage, read_context_length, read_usage
from kvforensics.audit.http_client import read_events, read_json

_ANSWER_FIELDS = ("content", "text", "reasoning_content", "reasoning")
_REFUSABLE = ("stream_options", "temperature", "max_tokens", "stream", "chat template")
_MAX_EVENTS = 100_000

JsonPath = tuple[str | int, ...]


@dataclass(frozen=True)
class Response:
    status: int  # 0 if none came
    served: bool = False
    seconds: float | None = None  # to the first token of a stream, or else to the end
    usage: Usage = field(default_factory=Usage)
    matches: tuple[MarkerMatch, ...] = ()
    answer_digest: bytes | None = field(default=None, repr=False)  # None if it is empty; only compared, never stored
    refused: str | None = None  # which of _REFUSABLE an error names
    retry_after: float | None = None
    context_length: int | None = None
    failure: str | None = None  # how the connection broke, in our words
    timed_out: bool = False


def _strings(event: dict[str, Any]) -> Iterator[tuple[JsonPath, str]]:
    pending: list[tuple[JsonPath, Any]] = [((), event)]
    while pending:
        path, value = pending.pop()
        if isinstance(value, str):
            yield path, value
        elif isinstance(value, dict | list):
            children = value.items() if isinstance(value, dict) else enumerate(value)
            pending += [((*path, name), child) for name, child in children]


def _is_answer(path: JsonPath) -> bool:
    return path[0] == "choices" and path[-1] in _ANSWER_FIELDS


def _refused(texts: dict[JsonPath, str]) -> str | None:
    """A validation error may quote the whole request, so the fields that point at the fault are read first."""
    pointers = [text for path, text in texts.items() if "param" in path or "loc" in path]
    for text in (" ".join(pointers), " ".join(texts.values())):
        for name in _REFUSABLE:
            if re.search(rf"\b{name}\b", text.lower().replace("chat_template", "chat template")):
                return name
    return None


def _retry_after(response: http.client.HTTPResponse) -> float | None:
    """The header has seconds or a date."""
    value = response.getheader("Retry-After", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", value):
        return float(value)
    with contextlib.suppress(ValueError, OverflowError):
        if date := email.utils.parsedate_tz(value):
            return max(0, email.utils.mktime_tz(date) - time.time())
    return None


def read_response(
    response: http.client.HTTPResponse,
    markers: Iterable[str],
    model: str,
    elapsed: Callable[[], float],
    timeout: float,
) -> Response:
    """Reads to the end, since hanging up would abort the request. What came before a broken connection still counts."""
    is_stream = "text/event-stream" in response.getheader("Content-Type", "")
    events = []
    pieces: defaultdict[JsonPath, list[str]] = defaultdict(list)
    first_token = None
    failure = None
    timed_out = False
    try:
        for event in read_events(response) if is_stream else [read_json(response)]:
            events.append(event)
            for path, text in _strings(event):
                pieces[path].append(text)
                if first_token is None and text.strip() and _is_answer(path):
                    first_token = elapsed()
            if elapsed() > timeout or len(events) > _MAX_EVENTS:
                raise TimeoutError
    except (OSError, http.client.HTTPException) as error:
        failure = "the response broke off"
        timed_out = isinstance(error, TimeoutError)
    texts = {path: "".join(parts) for path, parts in pieces.items()}
    answer = [text for path, text in sorted(texts.items(), key=lambda item: str(item[0])) if _is_answer(path)]
    answer_bytes = "\0".join(filter(None, answer)).encode(errors="surrogatepass")
    finish_reasons = {text for path, text in texts.items() if path[0] == "choices" and path[-1] == "finish_reason"}
    has_answer = bool(answer_bytes or finish_reasons)
    has_error = "error" in finish_reasons or any(event.get("error") for event in events)
    return Response(
        status=response.status,
        served=response.status == 200 and has_answer and not has_error and failure is None,
        seconds=elapsed() if first_token is None else first_token,
        usage=read_usage(events),
        matches=find_markers(texts.values(), markers),
        answer_digest=hashlib.sha256(answer_bytes).digest() if answer_bytes.strip() else None,
        refused=_refused(texts) if response.status != 200 else None,
        retry_after=_retry_after(response),
        context_length=read_context_length(events[0], model) if events else None,
        failure=failure,
        timed_out=timed_out,
    )
