"""What an audit of an API found, as data. All text in it is ours or the user's."""

from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Any

from kvforensics.api_audit.negotiation import Capabilities
from kvforensics.api_audit.options import Limits

SCHEMA = 1
CROSS_TENANT_HIT = "cross-tenant-hit"
CROSS_SALT_HIT = "cross-salt-hit"
UNEXPLAINED_HIT = "unexplained-hit"
WARM_ANSWER_DIFFERS = "warm-answer-differs"
CROSS_REQUEST_TEXT = "cross-request-text"
HAZARDS = (CROSS_TENANT_HIT, CROSS_SALT_HIT, UNEXPLAINED_HIT, WARM_ANSWER_DIFFERS, CROSS_REQUEST_TEXT)


class Answer(StrEnum):
    """There is no plain no: another replica, or another day, may differ."""

    YES = "yes"
    UNCLEAR = "unclear"
    NOT_SEEN = "not seen"
    NOT_MEASURED = "not measured"


@dataclass(frozen=True)
class SentPrompt:
    id: str
    tenant: str
    sent_at: float
    prompt: str


@dataclass(frozen=True)
class Sighting:
    """A marker in the response to a prompt that did not have it."""

    marker: str
    matched_words: int
    status: int
    writer: SentPrompt
    reader: SentPrompt


@dataclass(frozen=True)
class CacheTest:
    """Probes, which repeat an earlier prompt, against new prompts."""

    answer: Answer
    probes: int
    hits: int | None  # by the server's counts; None if it gives none
    hits_p: float
    pairs: int  # of a probe and its control
    probe_seconds: float | None  # medians
    control_seconds: float | None
    timing_p: float


@dataclass(frozen=True)
class AnswerTest:
    answer: Answer
    prompts: int
    cold_differs: int  # from the warm answer
    repeat_differs: int  # from the warm answer too, which is the server's own nondeterminism
    p: float


@dataclass(frozen=True)
class Measurements:
    asked_for_own_marker: int
    repeated_own_marker: int
    own_cache: CacheTest
    cross_tenant: CacheTest
    same_salt: CacheTest
    cross_salt: CacheTest
    cold_against_warm: AnswerTest
    unexplained_hits: list[str]  # request ids


@dataclass(frozen=True)
class LoggedRequest:
    id: str
    sent_at: float
    round: int | None
    role: str
    tenant: str
    status: int
    served: bool
    seconds: float | None
    prompt_tokens: int | None
    cached_tokens: int | None
    completion_tokens: int | None


@dataclass(frozen=True)
class ApiAuditResult:
    url: str
    model: str
    two_keys: bool
    server: Capabilities | None
    limits: Limits
    requests: int
    tokens: int
    rounds: int
    planned_rounds: int
    stopped: str | None
    leaks: list[Sighting]
    own_sightings: list[Sighting]  # the marker came from another request of the same tenant
    measurements: Measurements
    hazards: list[str]
    log: list[LoggedRequest]

    @property
    def verdict(self) -> str:
        return "leak" if self.leaks else "inconclusive"

    def to_dict(self) -> dict[str, Any]:
        return {"schema": SCHEMA, "verdict": self.verdict, **asdict(self)}
