"""The JSON body of a request."""

from typing import Any

from kvforensics.audit.api import dialects, endpoints, media
from kvforensics.audit.api.endpoints import Body
from kvforensics.audit.deployment import Deployment
from kvforensics.audit.requests import AUDIO, EMBEDDINGS, IMAGE, AuditRequest


def _with_media(body: Body, request: AuditRequest, hidden_size: int) -> Body:
    seed = request.media_seed or ""
    if request.media == EMBEDDINGS:
        rows = media.embeddings(seed, media.EMBEDDED_TOKENS, max(1, hidden_size))
        body = {name: value for name, value in body.items() if name not in ("prompt", "text", "input_ids")}
        if request.endpoint == endpoints.GENERATE.name:
            return body | {"input_embeds": rows}
        return body | {"prompt_embeds": media.as_torch_file(rows)}
    kind, url = {IMAGE: ("image_url", media.image_url), AUDIO: ("audio_url", media.audio_url)}[request.media or ""]
    item: dict[str, Any] = {"type": kind, kind: {"url": url(seed, request.media_form)}}
    if request.media_id:
        item["uuid"] = request.media_id
    return body | {"messages": [{"role": "user", "content": [item, {"type": "text", "text": request.prompt}]}]}


def _in_conversation(request: AuditRequest, previous_id: str | None) -> Body:
    if request.endpoint == endpoints.GENERATE.name:
        return {"session_params": {"id": request.conversation, "rid": previous_id}}
    return {"store": True, "previous_response_id": previous_id}


def build(deployment: Deployment, request: AuditRequest, stream: bool, previous_id: str | None) -> Body:
    """`previous_id` is the server's id for the last turn of the request's conversation."""
    assert request.prompt is not None
    dialect = deployment.dialect
    endpoint = deployment.endpoint_of(request)
    body = {"model": request.adapter or deployment.model, **endpoint.body(request.prompt, request.max_tokens)}
    if endpoint.generates:
        body |= dialect.extra_fields
    if dialect.id_field:
        body[dialect.id_field] = request.id
    if request.adapter and dialect is dialects.SGLANG:
        body |= {"model": f"{deployment.model}:{request.adapter}", "lora_path": request.adapter}
    if request.salt:
        body["cache_salt"] = request.salt
    if request.samples > 1:
        body |= {"n": request.samples, "temperature": 1}
    if request.beams:
        body |= {"use_beam_search": True, "temperature": 0}
    if request.prompts > 1:
        body["prompt"] = [request.prompt[: len(request.prompt) // (1 + index % 2)] for index in range(request.prompts)]
    if request.media:
        body = _with_media(body, request, deployment.hidden_size)
    if request.conversation:
        body |= _in_conversation(request, previous_id)
    if request.logprobs:
        body |= endpoint.for_logprobs or {}
    if stream and endpoint.generates:
        body["stream"] = True
    return body | request.fields
