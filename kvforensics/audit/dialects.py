"""How each engine's /v1/completions differs from OpenAI's."""

import json
from typing import Any, NamedTuple

from kvforensics.audit.requests import AuditRequest


class Dialect(NamedTuple):
    extra_fields: dict[str, Any]  # so that an answer runs to max_tokens
    id_field: str | None = None  # in addition to the X-Request-Id header
    takes_salt: bool = False
    takes_samples: bool = False
    takes_token_ids: bool = False
    abort_path: str | None = None  # for an engine that is slow to notice a closed connection

    def body(self, request: AuditRequest, model: str, stream: bool) -> dict[str, Any]:
        body = {
            "model": request.adapter or model,
            "prompt": request.prompt,
            "max_tokens": request.max_tokens,
            "temperature": 0,
            **self.extra_fields,
        }
        if self.id_field:
            body[self.id_field] = request.id
        if request.adapter and self is SGLANG:
            body["model"] = f"{model}:{request.adapter}"
        if request.salt and self.takes_salt:
            body["cache_salt"] = request.salt
        if request.samples > 1:
            body |= {"n": request.samples, "temperature": 1}
        if stream:
            body["stream"] = True
        return body


VLLM = Dialect({"ignore_eos": True}, takes_salt=True, takes_samples=True, takes_token_ids=True)
SGLANG = VLLM._replace(id_field="rid", abort_path="/abort_request")
TRANSFORMERS = Dialect({"generation_config": json.dumps({"eos_token_id": -1})})
PLAIN = Dialect({}, takes_samples=True)
BY_ENGINE: dict[str | None, Dialect] = {"sglang": SGLANG, "vllm": VLLM, "transformers": TRANSFORMERS}
