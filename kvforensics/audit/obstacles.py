"""Why a scenario cannot occur on an engine. Each function gives the reason, or None."""

from collections.abc import Callable

from kvforensics.audit import actions
from kvforensics.audit.api import endpoints
from kvforensics.audit.limits import LONGEST_PROMPT, EngineLimits


def needs_context(limits: EngineLimits) -> str | None:
    if not limits.context_length:
        return "the engine states no context length"
    return f"the context is over {LONGEST_PROMPT:,} tokens" if limits.context_length > LONGEST_PROMPT else None


def needs_own_engine(limits: EngineLimits) -> str | None:
    return None if limits.is_ours else "the audit changes only an engine that it started"


def needs_action(action: str) -> Callable[[EngineLimits], str | None]:
    def obstacle(limits: EngineLimits) -> str | None:
        if action in limits.api.actions:
            return None
        return needs_own_engine(limits) or actions.why_not_offered(action, limits.dialect.engine)

    return obstacle


def needs_adapter(limits: EngineLimits) -> str | None:
    return None if limits.adapters else "the server lists no adapter"


def needs_salt(limits: EngineLimits) -> str | None:
    has_salt = any(limits.api.has_field(endpoint, "cache_salt") for endpoint in limits.api.endpoints)
    return None if has_salt else "the engine takes no salt"


def needs_media(limits: EngineLimits) -> str | None:
    return None if limits.api.media else "the server takes no image, sound or embeddings"


def needs_completions(limits: EngineLimits, field: str) -> str | None:
    """With a field of the engines' own. One request for several prompts or beams needs a real router."""
    is_offered = limits.api.has_field(endpoints.COMPLETIONS.name, field) and limits.dialect.takes_token_ids
    return None if is_offered and not limits.prefill_servers else "the server's schema does not offer it"
