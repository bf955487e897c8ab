"""From token ids to text, and back."""

import itertools

import numpy as np

from kvforensics.analysis.reveal.model import ModelFiles, import_optional
from kvforensics.analysis.reveal.revelation import UNSURE
from kvforensics.analysis.reveal.transcript import NO_TOKEN
from kvforensics.errors import BadInput
from kvforensics.events.runs import Array

_LEFT_OUT = "[\N{HORIZONTAL ELLIPSIS}]"


class Detokenizer:
    def __init__(self, model: ModelFiles) -> None:
        tokenizers = import_optional("tokenizers")
        path = model.file("tokenizer.json")
        if not tokenizers.__version__.startswith("0."):
            raise BadInput("revealing text needs tokenizers before 1.0; in the checkout, run: pip install '.[reveal]'")
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(str(path))
        except Exception:  # it raises nothing narrower
            raise model.damaged("tokenizer.json") from None
        self._model = model
        self._pieces: dict[int, str] = {}

    def check(self, tokens: Array) -> None:
        """Refuse a model that lacks one of these ids. Nothing else about ids can show that it is the wrong one."""
        largest = int(tokens.max(initial=0))
        if largest <= max(self._tokenizer.get_vocab().values(), default=0):
            return
        # A model may have more embeddings than its tokenizer has tokens.
        size = self._model.config.get("vocab_size") if self._model.find("config.json") else None
        if not isinstance(size, int) or largest >= size:
            raise BadInput(f"the capture has token ids that {self._model.name} lacks; give the model that was served")

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def piece(self, token: int) -> str:
        if token not in self._pieces:
            self._pieces[token] = self._decode([token]) if self._has(token) else UNSURE
        return self._pieces[token]

    def text(self, tokens: Array, positions: Array | None = None) -> str:
        """Tokens are decoded together, as a character may take several, but never across one that is missing."""
        breaks = np.flatnonzero(np.diff([] if positions is None else positions) != 1) + 1
        return _LEFT_OUT.join(
            "".join(
                self._decode(list(group)) if known else UNSURE * len(list(group))
                for known, group in itertools.groupby(run.tolist(), self._has)
            )
            for run in np.split(tokens, breaks)
        )

    def _has(self, token: int) -> bool:
        return token != NO_TOKEN and self._tokenizer.id_to_token(token) is not None

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=False))
