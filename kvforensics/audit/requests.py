"""What the audit asks of an engine, and what comes back."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

TENANTS = ("acme", "beta", "cedar", "delta")
TENANT_PATTERN = r"audit-([a-z]+)-\d{7}"  # of one width, as SGLang aborts every id that starts with the one given
MAX_AT_ONCE = 64
SERVED, REFUSED, ABORTED, TIMED_OUT, UNREACHABLE = "served", "refused", "aborted", "timed out", "unreachable"
CUT_OFF = "cut off"  # as the time for traffic was up

Prompt = str | list[int]


class PromptPiece(NamedTuple):
    """Made-up text. Pieces with one seed start alike."""

    seed: str
    length: int
    tenant: str  # whose marker it carries


@dataclass(frozen=True)
class AuditRequest:
    id: str
    new: int  # tokens to generate
    pieces: tuple[PromptPiece, ...] = ()
    prompt: Prompt | None = None  # in place of pieces, once it has been spelled out
    follows: str | None = None  # an earlier ask, whose prompt and answer come first
    salt: str | None = None
    samples: int = 1
    adapter: str | None = None
    delay: float = 0.0  # seconds into its round
    joins_after_chunks: int | None = None  # of the answer to its round's first ask, however slow the engine
    abort_after_seconds: float | None = None
    abort_after_chunks: int | None = None
    purpose: str = ""

    @property
    def length(self) -> int:
        """Of its own text, in tokens as far as can be known without the engine."""
        spelled = self.prompt.split() if isinstance(self.prompt, str) else self.prompt or ()
        return sum(piece.length for piece in self.pieces) or len(spelled)

    @property
    def aborts(self) -> bool:
        return self.abort_after_seconds is not None or self.abort_after_chunks is not None


Round = list[AuditRequest]  # sent together; the next round waits for all of them
Play = list[Round]


class AuditReply(NamedTuple):
    ask: AuditRequest
    prompt: Prompt
    outcome: str
    status: int = 0
    text: str = ""  # the answer, or why it was refused
    prompt_tokens: int | None = None
    seconds: float = 0.0


def id_in(name: str | None) -> str | None:
    """Engines put their own prefixes and suffixes around an ask's id."""
    return match[0] if (match := re.search(TENANT_PATTERN, name or "")) else None


def tenant_of(ask_id: str) -> str:
    return ask_id.split("-")[1]


def serial(ask_id: str) -> int:
    return int(ask_id.split("-")[2])


def all_requests(play: Play) -> list[AuditRequest]:
    return [ask for each in play for ask in each]


class IdGenerator:
    """Hands out ids and seeds, none of them twice."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._ids: Iterator[int] = itertools.count(1)
        self._seeds: Iterator[int] = itertools.count(1)

    def id(self, tenant: str) -> str:
        return f"audit-{tenant}-{next(self._ids):07}"

    def seed(self) -> str:
        return f"{self._seed}.{next(self._seeds)}"

    def afresh(self, play: Play) -> Play:
        """The same play under new ids and with new text, so that nothing of an earlier try is in the cache."""
        ids = {each: self.id(tenant_of(each)) for each in dict.fromkeys(ask.id for ask in all_requests(play))}
        seeds = {piece.seed: self.seed() for ask in all_requests(play) for piece in ask.pieces}

        def renewed(ask: AuditRequest) -> AuditRequest:
            pieces = tuple(piece._replace(seed=seeds[piece.seed]) for piece in ask.pieces)
            return replace(ask, id=ids[ask.id], pieces=pieces, follows=ids.get(ask.follows or ""))

        return [list(map(renewed, each)) for each in play]
