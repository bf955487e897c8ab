"""The requests that the audit sends, and their replies."""

import itertools
import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

TENANTS = ("acme", "beta", "cedar", "delta")
ID_PATTERN = r"audit-([a-z]+)-\d{7}"  # fixed width, as SGLang aborts every id that starts with the one given
MAX_CONCURRENT = 512
_NAME_PREFIX = "audit-name-"
_CHANCE_TOKENS = 8

SERVED = "served"
REFUSED = "refused"
ABORTED = "aborted"
TIMED_OUT = "timed out"
UNREACHABLE = "unreachable"
CUT_OFF = "cut off"  # the audit's time ran out
DONE = "done"  # of an action

IMAGE = "image"
AUDIO = "audio"
EMBEDDINGS = "embeddings"  # in place of the prompt
MEDIA = IMAGE, AUDIO, EMBEDDINGS

# Purposes of the requests that try out an endpoint or a field.
DISCOVERY = "discovery"
SCREENED = "screened"

Prompt = str | list[int]


class PromptPiece(NamedTuple):
    """Random text. Pieces with the same seed have a common prefix."""

    seed: str
    length: int
    tenant: str  # whose marker it contains


@dataclass(frozen=True)
class AuditRequest:
    id: str
    max_tokens: int
    pieces: tuple[PromptPiece, ...] = ()
    prompt: Prompt | None = None  # is used in place of the pieces
    follows: str | None = None  # an earlier request, whose prompt and answer are put before this prompt
    salt: str | None = None
    samples: int = 1
    adapter: str | None = None
    delay: float = 0.0  # seconds after the start of its round
    joins_after_chunks: int | None = None  # is sent once its round's first request has streamed this many
    abort_after_seconds: float | None = None
    abort_after_chunks: int | None = None
    purpose: str = ""

    endpoint: str | None = None  # by default, the deployment's first
    fields: dict[str, Any] = field(default_factory=dict)  # more of the body
    stream: bool = False
    logprobs: bool = False
    prompts: int = 1  # the others are the prompt again, or its first half
    beams: bool = False  # its samples are the beams of a search
    media: str | None = None  # one of MEDIA
    media_seed: str | None = None
    media_form: str | None = None
    media_id: str | None = None
    conversation: str | None = None  # that the server keeps

    action: str | None = None  # a call that changes the server's state, in place of a prompt
    adapter_version: int = 0  # of the weights that the action loads

    after: str | None = None  # an earlier request of its round, whose end, or late operation, it waits for
    server: int | None = None  # which prefill server gets it
    late: str | None = None  # the kind of operation that is held back once it is sent
    abort_when_late: bool = False

    trial: str | None = None  # the cache-key trial that it is a part of
    tested_field: str = ""
    variant: int = 0

    @property
    def length(self) -> int:
        """Of its own text, in tokens, estimated without a tokenizer."""
        tokens = self.prompt.split() if isinstance(self.prompt, str) else self.prompt or ()
        return sum(piece.length for piece in self.pieces) or len(tokens)

    @property
    def is_exploratory(self) -> bool:
        """It may fail on a healthy server, or be served without the model and so without a record."""
        return self.purpose in (DISCOVERY, SCREENED)

    @property
    def aborts(self) -> bool:
        return self.abort_after_seconds is not None or self.abort_after_chunks is not None or self.abort_when_late


Round = list[AuditRequest]  # sent concurrently; the next round waits until all have ended
Traffic = list[Round]


class AuditReply(NamedTuple):
    request: AuditRequest
    prompt: Prompt
    outcome: str
    status: int = 0  # of HTTP; 0 if there was no response
    text: str = ""  # the answer, or why it was refused
    prompt_tokens: int | None = None
    seconds: float = 0.0
    numbers: tuple[float, ...] = ()  # its log-probabilities, scores or embedding
    response_id: str | None = None
    was_late: bool = False  # an operation was held back

    def hit_own_text(self, cached_tokens: int, recorded_length: int) -> bool:
        """A hit on a template or a system prompt does not count, nor do a few tokens that match by chance."""
        sent_length = len(self.prompt.split() if isinstance(self.prompt, str) else self.prompt)
        own_length = min(sent_length, recorded_length)
        own_cached = cached_tokens - (recorded_length - own_length)
        return own_cached >= max(own_length / 4, _CHANCE_TOKENS)

    @property
    def has_failed(self) -> bool:
        """By a fault of the server's, and not as a bad request."""
        return self.outcome in (TIMED_OUT, UNREACHABLE) or self.status >= 500

    @property
    def may_succeed_later(self) -> bool:
        return self.status in (429, 500, 502, 503, 504)


def audit_id_in(name: str | None) -> str | None:
    """The id that we sent, without the prefix and suffix that an engine adds. None for another client's request."""
    match = re.search(ID_PATTERN, name or "")
    return match[0] if match else None


def tenant_of(request_id: str) -> str:
    return request_id.split("-")[1]


def serial_of(request_id: str) -> int:
    return int(request_id.split("-")[2])


def all_requests(traffic: Traffic) -> list[AuditRequest]:
    return list(itertools.chain.from_iterable(traffic))


def served_ids(replies: list[AuditReply]) -> list[str]:
    return [reply.request.id for reply in replies if reply.outcome == SERVED]


class IdGenerator:
    """Hands out unique request ids and prompt seeds."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._ids = itertools.count(1 + seed % 900 * 10_000)  # a staging server has seen earlier audits' ids
        self._seeds = itertools.count(1)

    def request_id(self, tenant: str) -> str:
        return f"audit-{tenant}-{next(self._ids):07}"

    def prompt_seed(self) -> str:
        return f"{self._seed}.{next(self._seeds)}"

    def name(self) -> str:
        """For a salt, an adapter, an item or a conversation."""
        return f"{_NAME_PREFIX}{self._seed}-{next(self._seeds)}"

    def fresh_copy(self, traffic: Traffic) -> Traffic:
        """The same traffic with new ids and new text, so that it cannot hit what an earlier try left in the cache."""
        requests = all_requests(traffic)
        ids = {old: self.request_id(tenant_of(old)) for old in dict.fromkeys(request.id for request in requests)}
        seeds = {piece.seed: self.prompt_seed() for request in requests for piece in request.pieces}
        names: dict[str, str] = defaultdict(self.name)

        def renew(request: AuditRequest) -> AuditRequest:
            renamed: dict[str, Any] = {
                key: names[value]
                for key, value in vars(request).items()
                if key != "prompt" and isinstance(value, str) and value.startswith(_NAME_PREFIX)
            }
            renamed |= {key: ids.get(getattr(request, key) or "") for key in ("id", "follows", "after")}
            pieces = tuple(piece._replace(seed=seeds[piece.seed]) for piece in request.pieces)
            return replace(request, pieces=pieces, **renamed)

        return [list(map(renew, concurrent)) for concurrent in traffic]
