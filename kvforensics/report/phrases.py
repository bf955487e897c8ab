"""Shortening names and lists so that they fit a page."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from kvforensics.report.document import Block, Paragraph, with_code

_MAX_NAME = 120
MAX_SENTENCE = 600
_ENGINE_NAMES = {
    "sglang": "SGLang",
    "vllm": "vLLM",
    "transformers": "Transformers",
    "import": "a runtime's imported events",
    "Recorder": "a runtime with kvforensics.Recorder",
}

_T = TypeVar("_T")


def short(value: object, limit: int = _MAX_NAME) -> str:
    """Cuts out the middle, since ids differ most at their ends."""
    text = str(value)
    return text if len(text) <= limit else f"{text[: limit - 21]}…{text[-20:]}"


def with_short_names(value: _T) -> _T:
    """A copy of a result, or of a list of results, in which every string is shortened."""
    copy: Any = value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: with_short_names(getattr(value, field.name)) for field in dataclasses.fields(value)}
        copy = dataclasses.replace(value, **fields)
    elif isinstance(value, list):
        copy = [with_short_names(item) for item in value]
    elif isinstance(value, str):
        copy = short(value)
    return copy  # type: ignore[no-any-return]


def engine_name(engine: str, version: str = "") -> str:
    return f"{_ENGINE_NAMES.get(engine, short(engine))} {short(version)}".strip()


def tenant_name(tenant: object) -> str:
    return "not known" if tenant is None else short(tenant)


def listed(names: Iterable[str], limit: int = 5) -> str:
    """The distinct names, as in "a, b and c" or "a, b and 3 more"."""
    distinct = list(dict.fromkeys(names))
    shown = [short(name) for name in distinct[:limit]]
    if len(distinct) > limit:
        shown.append(f"{len(distinct) - limit:,} more")
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def sentence(text: str) -> str:
    """Adds the capital and the full stop. Not for text that starts with a user's name, whose case matters."""
    return f"{text[:1].upper()}{text[1:].rstrip('.')}."


def truncation_note(total: int, shown: int, noun: str, command: str = "kvforensics analyze --json") -> Iterator[Block]:
    """Says where to find the rest, if a table was cut short."""
    if total > shown:
        text = f"These are the first {shown:,} of {total:,} {noun}; `{command}` lists them all."
        yield Paragraph(with_code(text), "aside")
