"""The endpoints that run the model, and where each takes a prompt."""

from collections.abc import Callable
from typing import Any, NamedTuple

from kvforensics.audit.prompts import MARKED_TOKEN_ID
from kvforensics.audit.requests import Prompt

Body = dict[str, Any]

_ITEM_IDS = [301, MARKED_TOKEN_ID, 302, 303]
_LABEL_IDS = [304, 305]
_DOCUMENT = " the of and to"


class Endpoint(NamedTuple):
    name: str
    path: str
    body: Callable[[Prompt, int], Body]  # from the prompt and the number of tokens to generate
    generates: bool = True  # as many tokens as it is asked for, and can stream them
    takes_text: bool = True
    takes_ids: bool = False
    for_logprobs: Body | None = None  # what makes it return a log-probability
    engine: str | None = None  # the only one on which the path has this meaning


def _as_message(prompt: Prompt, max_tokens: int) -> Body:
    return {"messages": [{"role": "user", "content": prompt}], "max_tokens": max_tokens, "temperature": 0}


def _as_batch_of_chats(prompt: Prompt, _: int) -> Body:
    body = _as_message(prompt, 1)
    return body | {"messages": [body["messages"]]}


def _sglang_generate(prompt: Prompt, max_tokens: int) -> Body:
    sampling = {"max_new_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    return {"text" if isinstance(prompt, str) else "input_ids": prompt, "sampling_params": sampling}


def _vllm_generate(prompt: Prompt, max_tokens: int) -> Body:
    return {"token_ids": prompt, "sampling_params": {"max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}}


def _label_scores(prompt: Prompt, _: int) -> Body:
    return {"query": prompt, "items": [_ITEM_IDS], "label_token_ids": _LABEL_IDS}


COMPLETIONS = Endpoint(
    "completions",
    "/v1/completions",
    lambda prompt, max_tokens: {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0},
    takes_ids=True,
    for_logprobs={"logprobs": 1},
)
CHAT = Endpoint("chat", "/v1/chat/completions", _as_message, for_logprobs={"logprobs": True})
RESPONSES = Endpoint(
    "responses",
    "/v1/responses",
    lambda prompt, max_tokens: {"input": prompt, "max_output_tokens": max_tokens, "temperature": 0},
)
GENERATE = Endpoint(
    "generate", "/generate", _sglang_generate, takes_ids=True, for_logprobs={"return_logprob": True}, engine="sglang"
)
_IDS_ONLY: dict[str, Any] = {"takes_text": False, "takes_ids": True}
# A request that names no endpoint goes to the first of these that the server offers.
PRIMARY = (
    COMPLETIONS,
    Endpoint("embeddings", "/v1/embeddings", lambda prompt, _: {"input": prompt}, generates=False, takes_ids=True),
    CHAT,
    Endpoint("rerank", "/v1/rerank", lambda prompt, _: {"query": prompt, "documents": [_DOCUMENT]}, generates=False),
)
ALL = (
    *PRIMARY,
    RESPONSES,
    Endpoint("messages", "/v1/messages", _as_message),
    GENERATE,
    Endpoint("tokens", "/inference/v1/generate", _vllm_generate, engine="vllm", **_IDS_ONLY),
    Endpoint("label-score", "/v1/score", _label_scores, generates=False, engine="sglang", **_IDS_ONLY),
    Endpoint("generative-score", "/generative_scoring", _label_scores, generates=False, engine="vllm", **_IDS_ONLY),
    Endpoint(
        "score", "/v1/score", lambda prompt, _: {"text_1": prompt, "text_2": _DOCUMENT}, generates=False, engine="vllm"
    ),
    Endpoint("classify", "/classify", lambda prompt, _: {"input": prompt}, generates=False, engine="vllm"),
    Endpoint("pooling", "/pooling", lambda prompt, _: {"input": prompt}, generates=False, engine="vllm"),
    Endpoint("encode", "/encode", lambda prompt, _: {"text": prompt}, generates=False, engine="sglang"),
    Endpoint("chat-batch", "/v1/chat/completions/batch", _as_batch_of_chats, generates=False, engine="vllm"),
)
BY_NAME = {endpoint.name: endpoint for endpoint in ALL}
