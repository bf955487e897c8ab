"""From a prompt as a gateway logged it to the tokens that the engine got."""

from collections.abc import Iterator
from datetime import UTC, datetime

import jinja2
import numpy as np
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kvforensics.analysis.results import Request
from kvforensics.analysis.reveal.detokenizer import Detokenizer
from kvforensics.analysis.reveal.model import ModelFiles
from kvforensics.errors import BadInput
from kvforensics.events.runs import Array
from kvforensics.gateway import texts


class PromptEncoder:
    def __init__(self, model: ModelFiles, tokenizer: Detokenizer) -> None:
        self._model = model
        self._tokenizer = tokenizer

    def tokens(self, prompts: set[str], request: Request) -> Array:
        """Of the one prompt that has as many as the engine counted."""
        encodings = {tuple(tokens) for prompt in prompts for tokens in self._encodings(prompt, request)}
        fitting = [tokens for tokens in encodings if len(tokens) == request.prompt_length]
        if len(fitting) > 1:
            raise BadInput(
                f"the log has several prompts with the id {request.request!r}; keep only the right one's row"
            )
        if not fitting:
            counts = " or ".join(f"{count:,}" for count in sorted(set(map(len, encodings))))
            raise BadInput(
                f"the log's prompt for {request.request!r} has {counts} tokens, and the engine's had "
                f"{request.prompt_length:,}; the model or its chat template differs, or the gateway changed the text"
            )
        return np.array(fitting[0], np.int64)

    def _encodings(self, prompt: str, request: Request) -> Iterator[list[int]]:
        if messages := texts.messages(prompt):
            yield self._tokenizer.encode(_chat_text(messages, request, self._model), add_special_tokens=False)
            return
        for text in {prompt, texts.plain_text(prompt)}:
            for add_special_tokens in (True, False):
                yield self._tokenizer.encode(text, add_special_tokens)


def _chat_text(messages: list[dict[str, str]], request: Request, model: ModelFiles) -> str:
    """As Transformers renders a chat template, which both engines rely on."""
    config = model.json("tokenizer_config.json")
    file = model.find("chat_template.jinja")
    template = file.read_text(encoding="utf-8") if file else config.get("chat_template")
    if not isinstance(template, str):
        raise BadInput(f"the log has a chat, and {model.name} has no chat template; add it as chat_template.jinja")
    special = {name: value for name, value in config.items() if name.endswith("_token")}
    special = {name: value.get("content") if isinstance(value, dict) else value for name, value in special.items()}
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    now = datetime.fromtimestamp(request.arrived or 0, UTC)
    try:
        rendered = environment.from_string(template, special | {"strftime_now": now.strftime})
        return rendered.render(messages=messages, add_generation_prompt=True)
    except (jinja2.TemplateError, TypeError) as error:  # its message could quote the text
        raise BadInput(
            f"the chat template of {model.name} does not take the log's messages ({type(error).__name__}); "
            "give the model that was served"
        ) from None
