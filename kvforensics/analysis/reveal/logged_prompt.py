"""A writer's prompt from the gateway's log, for a capture that has neither its tokens nor its KV.

A capture's digests are keyed, and the key is not in it. So a row is accepted if it has the writer's id, and its text
has exactly as many tokens as the engine counted.
"""

from collections.abc import Iterator
from datetime import UTC, datetime

import jinja2
import numpy as np
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kvforensics.analysis.core import Analysis
from kvforensics.analysis.results import Request
from kvforensics.analysis.reveal.detokenizer import Detokenizer
from kvforensics.analysis.reveal.model import ModelFiles
from kvforensics.errors import BadInput
from kvforensics.events.request_ids import spellings
from kvforensics.events.runs import Array
from kvforensics.gateway import texts
from kvforensics.gateway.log import read_log, shared_ids


def logged_prompts(analysis: Analysis, writer: Request) -> set[str]:
    """The prompts of the log's rows with the writer's id."""
    if analysis.options.log is None:
        return set()
    log = read_log(analysis.options.log, analysis.options.columns)
    rows = shared_ids(log, set(spellings(*analysis.index.ids(writer)))).index
    return set(texts.text_column(log, "prompt")[rows].dropna())


def prompt_tokens(prompts: set[str], writer: Request, model: ModelFiles, tokenizer: Detokenizer) -> Array:
    encodings = {tuple(tokens) for prompt in prompts for tokens in _encodings(prompt, writer, model, tokenizer)}
    fitting = [tokens for tokens in encodings if len(tokens) == writer.prompt_length]
    if len(fitting) > 1:
        raise BadInput(f"the log has several prompts with the id {writer.request!r}; keep only the right one's row")
    if not fitting:
        counts = " or ".join(f"{count:,}" for count in sorted(set(map(len, encodings))))
        raise BadInput(
            f"the log's prompt for {writer.request!r} has {counts} tokens, and the engine's had "
            f"{writer.prompt_length:,}; the model or its chat template differs, or the gateway changed the text"
        )
    return np.array(fitting[0], np.int64)


def _encodings(prompt: str, writer: Request, model: ModelFiles, tokenizer: Detokenizer) -> Iterator[list[int]]:
    if messages := texts.messages(prompt):
        yield tokenizer.encode(_chat_text(messages, writer, model), add_special_tokens=False)
        return
    for text in {prompt, texts.plain_text(prompt)}:
        for add_special_tokens in (True, False):
            yield tokenizer.encode(text, add_special_tokens)


def _chat_text(messages: list[dict[str, str]], writer: Request, model: ModelFiles) -> str:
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
    now = datetime.fromtimestamp(writer.arrived or 0, UTC)
    try:
        rendered = environment.from_string(template, special | {"strftime_now": now.strftime})
        return rendered.render(messages=messages, add_generation_prompt=True)
    except (jinja2.TemplateError, TypeError) as error:  # its message could quote the text
        raise BadInput(
            f"the chat template of {model.name} does not take the log's messages ({type(error).__name__}); "
            "give the model that was served"
        ) from None
