"""A request, its JSON in the form that the server accepts, and the record of one attempt to send it."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from kvforensics.api_audit.options import CHAT, Tenant
from kvforensics.api_audit.prompts import Prompt
from kvforensics.api_audit.responses import Response


class Role(StrEnum):
    """What a request is for. Each round has an owner, and the other tenant."""

    SETUP = "setup"
    COLD = "cold"  # the owner's new prompt
    WARM = "warm"  # the owner sends it again
    WARM_CONTROL = "warm-control"  # the owner sends a new prompt of the same length
    REPEAT = "repeat"  # the owner sends it a third time
    GUESS = "guess"  # the other tenant sends it
    GUESS_CONTROL = "guess-control"
    SALTED_COLD = "salted-cold"
    SAME_SALT = "same-salt"
    OTHER_SALT = "other-salt"
    SALT_CONTROL = "salt-control"
    UNRELATED = "unrelated"  # the other tenant asks for a phrase that its prompt lacks
    DIVERGING = "diverging"  # the other tenant sends one of the owner's prompts, but for the marker


@dataclass(frozen=True)
class Request:
    role: Role
    tenant: Tenant
    prompt: Prompt
    round: int | None = None
    salt: str | None = None


@dataclass(frozen=True)
class RequestFormat:
    api: str
    limit_field: str = "max_tokens"
    temperature: bool = True
    stream: bool = True

    def body(self, request: Request, model: str, answer_tokens: int) -> dict[str, Any]:
        body: dict[str, Any] = {"model": model, self.limit_field: answer_tokens}
        text = request.prompt.text(self.api)
        if self.api == CHAT:
            body["messages"] = [{"role": "user", "content": text}]
        else:
            body["prompt"] = text
        if self.temperature:
            body["temperature"] = 0
        if self.stream:
            body["stream"] = True
            body["stream_options"] = {"include_usage": True}
        if request.salt:
            body["cache_salt"] = request.salt
        return body


@dataclass(frozen=True)
class Attempt:
    id: str  # ours, sent as X-Request-Id
    sent_at: float  # Unix seconds
    request: Request
    prompt_text: str
    response: Response
    may_hit_itself: bool  # an earlier attempt failed after the engine may have cached the prompt
