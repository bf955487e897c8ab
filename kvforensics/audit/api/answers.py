"""What the audit takes from a response, whichever endpoint gave it."""

from collections.abc import Iterator
from typing import Any

_TEXT_KEYS = ("text", "content", "delta")
_NUMBER_KEYS = ("logprob", "token_logprobs", "output_token_logprobs", "scores", "score", "relevance_score", "embedding")
_ANSWER_KEYS = {"choices", "output", "content", "data", "scores", "results", "meta_info"}
_MAX_NUMBERS = 64


def _values_under(value: Any, keys: tuple[str, ...], key: str = "") -> Iterator[Any]:
    if isinstance(value, dict):
        for name, child in value.items():
            yield from _values_under(child, keys, name)
    elif isinstance(value, list):
        for child in value:
            yield from _values_under(child, keys, key)
    elif key in keys:
        yield value


def is_error(answer: dict[str, Any]) -> bool:
    return bool(answer.get("error")) or answer.get("object") == "error"


def is_answer(answer: dict[str, Any]) -> bool:
    return not is_error(answer) and not _ANSWER_KEYS.isdisjoint(answer)


def text(answer: dict[str, Any]) -> str:
    return "\n".join(value for value in _values_under(answer, _TEXT_KEYS) if isinstance(value, str))


def numbers(answer: dict[str, Any]) -> tuple[float, ...]:
    """Its log-probabilities, scores or embedding."""
    return tuple(value for value in _values_under(answer, _NUMBER_KEYS) if isinstance(value, float))[:_MAX_NUMBERS]


def error_text(answer: dict[str, Any]) -> str:
    error = answer.get("error") or answer
    if isinstance(error, dict):
        error = error.get("message") or error.get("detail") or ""
    return str(error)[:300]


def prompt_tokens(answer: dict[str, Any]) -> int | None:
    match answer:
        case {"usage": {"prompt_tokens": int(tokens)}} | {"usage": {"input_tokens": int(tokens)}}:
            return tokens
    return None


def response_id(answer: dict[str, Any]) -> str | None:
    match answer:
        case {"id": str(found)} | {"meta_info": {"id": str(found)}}:
            return found
    return None
