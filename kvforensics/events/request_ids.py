"""How engines change a request id that a client or a gateway gives them."""

import re

# vLLM puts its endpoint's prefix before an X-Request-Id. SGLang and Transformers add none.
_PREFIXES = (
    "chatcmpl",
    "classify",
    "cmpl",
    "decision",
    "embd",
    "generate-tokens",
    "generative-scoring",
    "pooling",
    "score",
    "transcribe",
    "translate",
)
_PREFIX = re.compile(f"^(?:{'|'.join(_PREFIXES)})-(?=.)")


def spellings(*ids: str) -> list[str]:
    """The ids under which a log may have a request that the engine knows by `ids`, the exact ones first."""
    return list(dict.fromkeys([*ids, *(_PREFIX.sub("", engine_id) for engine_id in ids)]))


def is_vllm_variant(engine_id: str, client_id: str) -> bool:
    """vLLM adds the number of a prompt or a sample to the client's id, and a random suffix."""
    return re.fullmatch(rf"(\d+_)?{re.escape(client_id)}([-_]\d+)?(-[0-9a-f]{{8}})?", engine_id) is not None
