"""Finds the ids in an HTTP response's bytes. Nothing else of a response is parsed or kept."""

import re

_HEAD_BYTES = 2048
_SCALAR_FIELDS = rb'(?:"\w+": ?(?:"[^"\\]*"|[\w.+-]+), ?)*'
# The id of the response itself, also in the first event of a stream. An id nested deeper could be the user's data.
_OWN_ID = re.compile(
    rb"(?:event: ?[^\n]*\n)?(?:data: ?)?\{%b" % _SCALAR_FIELDS
    + rb'(?:"(?:message|response)": ?\{%b)?' % _SCALAR_FIELDS
    + rb'"id": ?"([^"\\]{1,512})"'
)
# The ids that vLLM and SGLang give the items of the Responses API. Inside a JSON string, the quotes would be escaped.
_ITEM_ID = re.compile(rb'"id": ?"((?:msg|rs|fc|ft|ctc|mcp)_[0-9a-f]{8,32})"')
_BARE_ITEM_ID = re.compile(rb'"item": ?\{"id": ?"([0-9a-f]{16,32})"')  # in vLLM 0.29.0's streams


def own_id(chunk: bytes) -> str | None:
    match = _OWN_ID.match(chunk, 0, _HEAD_BYTES)
    return match[1].decode(errors="replace") if match else None


def item_ids(chunk: bytes) -> list[str]:
    return [item_id.decode() for pattern in (_ITEM_ID, _BARE_ITEM_ID) for item_id in pattern.findall(chunk)]
