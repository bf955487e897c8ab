"""How each engine's API differs from OpenAI's."""

import json
from typing import Any, NamedTuple


class Dialect(NamedTuple):
    engine: str | None
    extra_fields: dict[str, Any]  # so that an answer runs to max_tokens
    id_field: str | None = None  # in addition to the X-Request-Id header
    takes_salt: bool = False
    takes_samples: bool = False
    takes_token_ids: bool = False
    abort_path: str | None = None  # for an engine that is slow to notice a closed connection
    reset_keeps_host_tier: bool = False
    small_pool_flags: str = ""  # with {slots}, {blocks} and {context}


VLLM = Dialect(
    "vllm",
    {"ignore_eos": True},
    takes_salt=True,
    takes_samples=True,
    takes_token_ids=True,
    reset_keeps_host_tier=True,
    small_pool_flags="--num-gpu-blocks-override {blocks} --max-model-len {context}",
)
SGLANG = VLLM._replace(
    engine="sglang",
    id_field="rid",
    abort_path="/abort_request",
    reset_keeps_host_tier=False,
    small_pool_flags="--max-total-tokens {slots} --context-length {context}",
)
TRANSFORMERS = Dialect(
    "transformers", {"generation_config": json.dumps({"eos_token_id": -1})}, small_pool_flags="--cb-num-blocks {blocks}"
)
PLAIN = Dialect(None, {}, takes_samples=True)
BY_ENGINE = {dialect.engine: dialect for dialect in (VLLM, SGLANG, TRANSFORMERS)}
