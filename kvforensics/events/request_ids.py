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
    return list(dict.fromkeys([*ids, *(_PREFIX.sub("", each) for each in ids)]))
