"""Values for a request field that the audit knows only from the server's schema."""

import re
from typing import Any

from kvforensics.audit.api import media
from kvforensics.audit.api.schema import ApiSchema, JsonSchema
from kvforensics.audit.prompts import MARKED_TOKEN_ID

# A value here would make the server open a connection or a file, or run code.
_REACHES_OUTSIDE = re.compile(
    r"(^|_)(hosts?|ports?|urls?|uris?|paths?|dir|files?|addr|address|ipc|bootstrap|transfer|handoff|tools?|servers?)(_|$)"
    r"|_data$|_template$|_processors?$|^content_parts$"
)
_PLAIN_TEXT = re.compile(r"[\w -]{0,64}", re.ASCII)
_MAX_DEPTH = 6
_INTEGERS = 8, 12
_FRACTIONS = 0.5, 0.75
_WORDS = "north", "stone"
# The schema does not say what these dictionaries may hold.
_OPTIONS: dict[str, tuple[Any, Any]] = {
    "mm_processor_kwargs": ({"do_normalize": False}, {"do_rescale": False}),
    "media_io_kwargs": tuple({"image": {"rgba_background_color": [red, 0, 0]}} for red in (0, 255)),
    "chat_template_kwargs": ({"enable_thinking": True}, {"enable_thinking": False}),
}


def is_harmless(value: Any, depth: int = 0) -> bool:
    """Whether these fields can name no host or file, and hold no code. A stranger's reproducer is held to this too."""
    if depth > _MAX_DEPTH:
        return False
    if isinstance(value, dict):
        names_are_plain = all(_PLAIN_TEXT.fullmatch(name) and not _REACHES_OUTSIDE.search(name) for name in value)
        return names_are_plain and is_harmless(list(value.values()), depth)
    if isinstance(value, list):
        return all(is_harmless(item, depth + 1) for item in value)
    return not isinstance(value, str) or bool(_PLAIN_TEXT.fullmatch(value))


def _within_bounds(number: float, schema: JsonSchema) -> float:
    bounded: float = max(min(number, schema.get("maximum", number)), schema.get("minimum", number))
    return bounded


class FieldValues:
    def __init__(self, schema: ApiSchema, hidden_size: int) -> None:
        self._schema = schema
        self._hidden_size = hidden_size

    def value(self, name: str, field: JsonSchema, variant: int, depth: int = 0) -> Any:
        """One of two values, for `variant` 0 and 1, that are not the default. None if the schema suggests none."""
        if name in _OPTIONS:
            return _OPTIONS[name][variant]
        # A list of a scalar's type is mostly for a batch of prompts.
        forms = sorted(self._schema.alternatives(field), key=lambda form: form.get("type") == "array")
        values = (self._of_type(name, form, field.get("default"), variant, depth) for form in forms if depth < 4)
        return next((value for value in values if value is not None), None)

    def _of_type(self, name: str, form: JsonSchema, default: Any, variant: int, depth: int) -> Any:
        if "const" in form:
            return form["const"]
        if choices := [choice for choice in form.get("enum", ()) if choice not in (default, None)]:
            return choices[variant % len(choices)]
        match form.get("type"):
            case "boolean":
                return not default
            case "integer":
                return MARKED_TOKEN_ID if "token_id" in name else int(_within_bounds(_INTEGERS[variant], form))
            case "number":
                return _within_bounds(_FRACTIONS[variant], form)
            case "string":
                return None if name.endswith("_id") else _WORDS[variant]  # a made-up id names nothing
            case "array":
                return self._array(name, form.get("items", {}), variant, depth)
            case "object":
                properties = form.get("properties", {})
                names = form.get("required") or list(properties)[:1]
                return {each: self.value(each, properties.get(each, {}), variant, depth + 1) for each in names} or None
        return None

    def _array(self, name: str, items: JsonSchema, variant: int, depth: int) -> list[Any] | None:
        if [form.get("type") for form in self._schema.alternatives(items)] == ["number"]:
            # Taken for an embedding. One of another width could stop the engine.
            return media.embeddings(f"{name} {variant}", 1, self._hidden_size)[0] or None
        item = self.value(name, items, variant, depth + 1)
        return None if item is None else [item]
