"""The server's own description of its API, from /openapi.json."""

from typing import Any

JsonSchema = dict[str, Any]


def _child(value: Any, *keys: str) -> JsonSchema:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else {}


class ApiSchema:
    def __init__(self, document: JsonSchema) -> None:
        self._paths = _child(document, "paths")
        self._named = _child(document, "components", "schemas")

    @property
    def is_known(self) -> bool:
        """A gateway may not pass it on, and vLLM hides it with --disable-fastapi-docs."""
        return bool(self._paths)

    @property
    def paths(self) -> list[str]:
        return list(self._paths)

    def has(self, path: str) -> bool:
        return path in self._paths

    def alternatives(self, schema: Any) -> list[JsonSchema]:
        """The types that a value may have, but for null."""
        schema = _child(schema)
        if "$ref" in schema:
            schema = _child(self._named, str(schema["$ref"]).rpartition("/")[2])
        members = schema.get("anyOf") or schema.get("oneOf")
        if isinstance(members, list):
            return [each for member in members for each in self.alternatives(member)]
        return [] if schema.get("type") == "null" else [schema]

    def fields(self, path: str) -> dict[str, JsonSchema]:
        body = _child(self._paths, path, "post", "requestBody", "content", "application/json", "schema")
        forms = reversed(self.alternatives(body))
        return {name: _child(field) for form in forms for name, field in _child(form, "properties").items()}
