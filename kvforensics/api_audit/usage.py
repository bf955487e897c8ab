"""Token counts and context lengths, under the names that providers give them."""

from dataclasses import dataclass
from typing import Any

_MAX_COUNT = 100_000_000
_CACHED_TOKENS = (
    "usage.prompt_tokens_details.cached_tokens",  # OpenAI, vLLM, SGLang and most others
    "usage.input_tokens_details.cached_tokens",
    "usage.prompt_cache_hit_tokens",  # DeepSeek
    "usage.cache_read_input_tokens",  # gateways to Anthropic's models
    "usage.cached_tokens",
    "timings.cache_n",  # llama.cpp
)
_CONTEXT_LENGTHS = ("max_model_len", "context_length", "context_window", "max_context_length")


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int | None = None  # the cached ones included
    completion_tokens: int | None = None  # those of reasoning included
    cached_tokens: int | None = None


def _largest_count(body: Any, *paths: str) -> int | None:
    """A gateway may fill in one name and leave a zero under another."""
    counts = []
    for path in paths:
        value = body
        for name in path.split("."):
            value = value.get(name) if isinstance(value, dict) else None
        if type(value) is int and 0 <= value <= _MAX_COUNT:
            counts.append(value)
    return max(counts, default=None)


def _places_of_usage(event: dict[str, Any]) -> list[Any]:
    """In a stream, Groq has it under a key of its own, and Moonshot in the last choice."""
    choices = event.get("choices")
    return [event, event.get("x_groq"), *(choices if isinstance(choices, list) else ())]


def read_usage(events: list[dict[str, Any]]) -> Usage:
    """Of a whole response, or of a stream's events, whose counts only grow."""
    places = [place for event in events for place in _places_of_usage(event)]

    def count(*paths: str) -> int | None:
        counts = [_largest_count(place, *paths) for place in places]
        return max((each for each in counts if each is not None), default=None)

    cached = count(*_CACHED_TOKENS)
    prompt = count("usage.prompt_tokens")
    if prompt is None and (prompt := count("usage.input_tokens")) is not None:
        # Anthropic's input_tokens leaves out what was read from the cache, and what was written to it.
        prompt += (count("usage.cache_read_input_tokens") or 0) + (count("usage.cache_creation_input_tokens") or 0)
    if prompt is not None and cached is not None and cached > prompt:
        prompt += cached
    completion = count("usage.completion_tokens", "usage.output_tokens")
    reasoning = count("usage.completion_tokens_details.reasoning_tokens")
    if prompt and completion is not None and reasoning:
        is_counted_apart = reasoning > completion or count("usage.total_tokens") == prompt + completion + reasoning
        completion += reasoning if is_counted_apart else 0
    # No prompt has zero tokens: that is a gateway's placeholder.
    return Usage(prompt or None, completion, cached)


def read_context_length(listing: dict[str, Any], model: str) -> int | None:
    models = listing.get("data")
    for entry in models if isinstance(models, list) else ():
        if isinstance(entry, dict) and entry.get("id") == model:
            return _largest_count(entry, *_CONTEXT_LENGTHS) or None
    return None
