"""The ids in an HTTP response, read from its bytes. Nothing else of a response is looked at or kept."""

import re

_HEAD_BYTES = 2048
_SCALARS = rb'(?:"\w+": ?(?:"[^"\\]*"|[\w.+-]+), ?)*'
# The id of the response itself, also in the first event of a stream. An id deeper down could be the user's data.
_OWN_ID = re.compile(
    rb"(?:event: ?[^\n]*\n)?(?:data: ?)?\{" + _SCALARS + rb'(?:"(?:message|response)": ?\{' + _SCALARS + rb")?"
    rb'"id": ?"([^"\\]{1,512})"'
)
# As both engines make them for the items of the Responses API. Within a JSON string, the quotes would be escaped.
_ITEM_ID = re.compile(rb'"id": ?"((?:msg|rs|fc|ft|ctc|mcp)_[0-9a-f]{8,32})"')
_BARE_ITEM_ID = re.compile(rb'"item": ?\{"id": ?"([0-9a-f]{16,32})"')  # in vLLM 0.29.0's streams


def own_id(chunk: bytes) -> str | None:
    match = _OWN_ID.match(chunk, 0, _HEAD_BYTES)
    return match[1].decode(errors="replace") if match else None


def item_ids(chunk: bytes) -> list[str]:
    return [each.decode() for pattern in (_ITEM_ID, _BARE_ITEM_ID) for each in pattern.findall(chunk)]
