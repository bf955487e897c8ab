"""The first few requests, all short: which API and fields the server takes, and how long a prompt may be."""

import random
from dataclasses import dataclass, replace

from kvforensics.api_audit.budget import Stop
from kvforensics.api_audit.client import Client, describe
from kvforensics.api_audit.options import CHAT, COMPLETIONS, ApiAuditOptions, Tenant
from kvforensics.api_audit.prompts import MIN_WORDS, prompt_pair
from kvforensics.api_audit.requests import Request, RequestFormat, Role
from kvforensics.api_audit.responses import Response

_USABLE_CONTEXT = 0.75
_ASSUMED_TOKENS_PER_WORD = 2.0  # until the server has counted a prompt


@dataclass(frozen=True)
class Capabilities:
    request_format: RequestFormat
    accepts_salt: bool
    context_length: int | None
    prompt_words: int
    counts_tokens: bool


def new_salt(rng: random.Random) -> str:
    return rng.randbytes(16).hex()


def _fallback(refused: RequestFormat, response: Response, may_change_api: bool) -> RequestFormat | None:
    """The next format to try. Each gives something up for good, so the tries are few. The limit is never given up."""
    other_api = RequestFormat(COMPLETIONS) if may_change_api and refused.api == CHAT else None
    if response.status not in (400, 422) or response.refused == "chat template":
        return other_api
    by_name = {
        "max_tokens": replace(refused, limit_field="max_completion_tokens") if refused.api == CHAT else refused,
        "temperature": replace(refused, temperature=False),
        # Without stream_options, a stream may have no counts.
        "stream_options": replace(refused, stream=False),
        "stream": replace(refused, stream=False),
    }
    plainest = replace(refused, temperature=False, stream=False)
    candidates = (by_name.get(response.refused or "", refused), plainest, other_api)
    return next(each for each in candidates if each != refused)


def _prompt_words(options: ApiAuditOptions, context_length: int | None, tokens_per_word: float) -> int:
    if context_length is None:
        return options.prompt_words
    fitting = int((context_length * _USABLE_CONTEXT - options.answer_tokens) / tokens_per_word)
    if fitting < MIN_WORDS:
        raise Stop(
            f"the model's context of {context_length:,} tokens has no room for a prompt and its answer; "
            "lower --answer-tokens, or choose another model"
        )
    return min(fitting, options.prompt_words)


def negotiate(client: Client, options: ApiAuditOptions, rng: random.Random) -> Capabilities:
    def send(tenant: Tenant, request_format: RequestFormat, salt: str | None = None) -> Response:
        prompt = prompt_pair(rng, MIN_WORDS, repeats_marker=False).marked
        return client.send(Request(Role.SETUP, tenant, prompt, salt=salt), request_format)

    first, second = options.tenants
    context_length = client.context_length()
    _prompt_words(options, context_length, _ASSUMED_TOKENS_PER_WORD)
    request_format = RequestFormat(options.api or CHAT)
    while not (response := send(first, request_format)).served:
        fallback = _fallback(request_format, response, may_change_api=options.api is None)
        if fallback is None:
            raise Stop(
                f"the server refused the plainest request ({describe(response)}), and its reason is not shown; "
                "check --model, and that the URL is the base URL that you give an OpenAI client"
            )
        request_format = fallback
    if not (other := send(second, request_format)).served:
        raise Stop(f"{second.name} was refused ({describe(other)}); check that {second.key_variable} may use the model")
    accepts_salt = send(first, request_format, new_salt(rng)).served
    # The template's tokens count as the words', so this errs towards shorter prompts.
    tokens = response.usage.prompt_tokens
    tokens_per_word = tokens / MIN_WORDS if tokens else _ASSUMED_TOKENS_PER_WORD
    words = _prompt_words(options, context_length, tokens_per_word)
    return Capabilities(request_format, accepts_salt, context_length, words, counts_tokens=bool(tokens))
