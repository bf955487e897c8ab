"""What each engine adds to OpenAI's completions, or leaves out of them."""

import json
from typing import Any, NamedTuple

from kvforensics.audit.requests import AuditRequest, Prompt


class Dialect(NamedTuple):
    always: dict[str, Any]  # mostly so that an answer runs to the length that was asked for
    id_field: str | None = None  # beside the X-Request-Id header
    salts: bool = False
    samples: bool = False
    token_ids: bool = False
    abort_path: str | None = None  # where hanging up is noticed late

    def body(self, ask: AuditRequest, prompt: Prompt, model: str, streams: bool) -> dict[str, Any]:
        body = {"model": ask.adapter or model, "prompt": prompt, "max_tokens": ask.new, "temperature": 0, **self.always}
        if self.id_field:
            body[self.id_field] = ask.id
        if ask.adapter and self is SGLANG:
            body["model"] = f"{model}:{ask.adapter}"
        if ask.salt and self.salts:
            body["cache_salt"] = ask.salt
        if ask.samples > 1:
            body |= {"n": ask.samples, "temperature": 1}
        return body | {"stream": True} if streams else body


SGLANG = Dialect({"ignore_eos": True}, "rid", salts=True, samples=True, token_ids=True, abort_path="/abort_request")
VLLM = Dialect({"ignore_eos": True}, salts=True, samples=True, token_ids=True)
TRANSFORMERS = Dialect({"generation_config": json.dumps({"eos_token_id": -1})})
PLAIN = Dialect({}, samples=True)


def of(engine: str | None) -> Dialect:
    return {"sglang": SGLANG, "vllm": VLLM, "transformers": TRANSFORMERS}.get(engine or "", PLAIN)
