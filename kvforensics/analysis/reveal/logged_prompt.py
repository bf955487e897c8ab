"""A writer's prompt from the gateway's log, for a capture that has neither its tokens nor its KV.

Context ids are keyed, and the key is not in the capture, so no word can be checked. What the capture does show of a
prompt is its id, tenant, arrival and length, and the exact position at which it parts from each other prompt.
"""

from itertools import islice
from typing import NamedTuple

import numpy as np

from kvforensics.analysis.core import Analysis
from kvforensics.analysis.loading.alignment import Alignment
from kvforensics.analysis.results import Request
from kvforensics.analysis.reveal.detokenizer import Detokenizer
from kvforensics.analysis.reveal.prompt_encoding import PromptEncoder
from kvforensics.analysis.tenants.prefixes import SharedPrefixes, context_ids_of
from kvforensics.errors import BadInput
from kvforensics.events.model import FIRST_DIGEST
from kvforensics.events.runs import Array
from kvforensics.gateway.lifetimes import logged_times
from kvforensics.gateway.texts import plain_text, text_column
from kvforensics.text import counted

_MAX_COMPARED = 16


class LoggedPrompt(NamedTuple):
    tokens: Array
    checked: str  # what the capture confirms of it, in words


class LoggedPrompts:
    def __init__(self, analysis: Analysis, alignment: Alignment) -> None:
        self._analysis = analysis
        self._alignment = alignment
        self._log = alignment.log.with_rows(alignment.log.rows.loc[alignment.shared_rows])
        self._prompts = text_column(self._log, "prompt")
        self._tenants = {request.tenant for request in analysis.requests}

    def has(self, request: Request) -> bool:
        """Whether any row with its id has a prompt."""
        return bool(self._prompts[self._rows_with_id(request)].notna().any())

    def exchange(self, request: Request, tokenizer: Detokenizer) -> tuple[Array, Array] | None:
        """The tokens of its prompt and of its answer, if the log has exactly one row for it, with both."""
        rows = self._rows(request)
        cells = [*self._prompts[rows].dropna(), *text_column(self._log, "answer")[rows].dropna()]
        if (len(rows), len(cells)) != (1, 2):
            return None
        prompt, answer = (np.array(tokenizer.encode(plain_text(cell), False), np.int64) for cell in cells)
        return prompt, answer

    def of(self, writer: Request, encoder: PromptEncoder) -> LoggedPrompt:
        """Refuses a text that the capture contradicts."""
        tokens = self._tokens(writer, encoder)
        namesakes = self._namesakes(writer)
        others = namesakes | self._with_longest_shared_prefix(writer)
        requests = self._analysis.index.requests
        ids = context_ids_of(self._analysis, {each: requests[each].prompt_length for each in (writer.number, *others)})
        confirmed = [0]
        for other in map(requests.__getitem__, sorted(others)):
            try:
                other_tokens = self._tokens(other, encoder)
            except BadInput:  # the log does not have its text either
                continue
            size = min(len(tokens), len(other_tokens))
            same_text = np.logical_and.accumulate(tokens[:size] == other_tokens[:size])
            own_ids, other_ids = ids[writer.number][:size], ids[other.number][:size]
            is_known = np.minimum(own_ids, other_ids) >= FIRST_DIGEST
            same_ids = is_known & (own_ids == other_ids)
            # With no id in common, the two may have had different keys or adapters.
            if not same_ids.any() and other.number not in namesakes:
                continue
            if (same_ids != (same_text & is_known)).any():
                raise _contradiction(writer, other, int(same_text.sum()))
            if other.number not in namesakes:
                confirmed.append(int(np.flatnonzero(same_ids)[-1]) + 1)
        return LoggedPrompt(tokens, self._in_words(writer, max(confirmed)))

    def _rows_with_id(self, request: Request) -> list[int]:
        return self._alignment.rows_with_id(self._analysis.index.response_ids(request.response))

    def _rows(self, request: Request) -> list[int]:
        """Those that may be its own."""
        rows = self._alignment.plausible(self._rows_with_id(request), request.arrived)
        if request.tenant is None or "tenant" not in self._log.rows:
            return rows
        is_anothers = self._log.rows["tenant"][rows].isin(self._tenants - {request.tenant, None})
        return list(is_anothers.index[~is_anothers])

    def _is_timed(self, request: Request) -> bool:
        """Whether its rows have a start and an end, and it arrived between them."""
        rows = self._rows(request)
        has_times = bool(request.arrived) and bool(np.isfinite(logged_times(self._log.rows.loc[rows])).all())
        return has_times and self._alignment.on_time(rows, request.arrived) == rows

    def _tokens(self, request: Request, encoder: PromptEncoder) -> Array:
        prompts = set(self._prompts[self._rows(request)].dropna())
        if not prompts:
            raise BadInput(
                f"the log's prompt with the id {request.request!r} is of another time or tenant than the capture's; "
                "give a log that has that request, or check --time-zone"
            )
        return encoder.tokens(prompts, request)

    def _namesakes(self, writer: Request) -> set[int]:
        """The requests in its pools that a row with its id could be taken for."""
        named = self._analysis.index.named(writer.request)
        alike = (each for each in named if (each.pools, each.prompt_length) == (writer.pools, writer.prompt_length))
        return set(islice((each.number for each in alike if each is not writer), _MAX_COMPARED))

    def _with_longest_shared_prefix(self, writer: Request) -> set[int]:
        prefixes = SharedPrefixes(self._analysis, {writer.number: writer.prompt_length}, among=None)
        deepest_first = reversed(list(prefixes.stretches(writer.number, np.arange(writer.prompt_length))))
        sharers = {
            request.response: request
            for _, by_tenant in deepest_first
            for senders in by_tenant
            for request in senders.requests
            if request.request != writer.request and request.response != writer.response
        }
        return {request.number for request in islice(filter(self.has, sharers.values()), _MAX_COMPARED)}

    def _in_words(self, writer: Request, shared: int) -> str:
        time = ", its time of arrival" if self._is_timed(writer) else ""
        words = f"The capture confirms its id{time} and its length of {counted(writer.prompt_length, 'token')}"
        if shared:
            words += f", and that another request in the log began with the same {counted(shared, 'token')}"
        return f"{words}. It cannot confirm the words: a change that keeps all this would not be seen."


def _contradiction(writer: Request, other: Request, equal_tokens: int) -> BadInput:
    if other.request == writer.request:
        return BadInput(
            f"the capture has different prompts of one length with the id {writer.request!r}, and the log does not "
            "tell them apart; capture again with `--tokens`"
        )
    return BadInput(
        f"the log's prompts for {writer.request!r} and {other.request!r} begin with "
        f"{counted(equal_tokens, 'equal token')}, which the capture contradicts; one of the two is not what the engine "
        "got, so remove its row"
    )
