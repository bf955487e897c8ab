"""Exposed is not surfaced: did the reader generate any of the text that it could attend to?"""

from typing import Any, NamedTuple

import numpy as np

from kvforensics.analysis.reveal.exposed_data import ExposedData
from kvforensics.analysis.reveal.transcript import NO_TOKEN
from kvforensics.events.model import NO_NUMBERS
from kvforensics.events.runs import Array

_TELLING = 4  # tokens in a row; unrelated texts often share fewer
_SUGGESTIVE = 2
_LAST_TOKEN = "a request's last generated token is never stored"


class Surfaced(NamedTuple):
    verdict: str
    reason: str
    stretch: Array = NO_NUMBERS


def surfaced(record: dict[str, Any], exposure: ExposedData, exposed: Array) -> Surfaced:
    """`exposed` has only the tokens that are known for sure."""
    if record["kind"] != "foreign-read":
        return Surfaced("no", "these tokens are the reader's own")
    reader, tokens = exposure.reader, exposure.reader_transcript.as_of()[1]
    prompt, answer = tokens[: reader.prompt_length], tokens[reader.prompt_length :]
    if np.all(tokens == NO_TOKEN):
        return Surfaced("unknown", "the reader's tokens are not stored; look for the text in the response that it got")
    if not reader.prompt_length or np.any(prompt == NO_TOKEN):
        return Surfaced("unknown", "the reader's prompt is not all on record, so what it repeats cannot be told apart")

    apart = np.insert(exposed, np.flatnonzero(np.diff(exposure.positions) != 1) + 1, NO_TOKEN)
    accepted = answer[: len(answer) - exposure.reader_transcript.drafts(reader.prompt_length)]
    stretch = _longest_stretch(accepted, apart, prompt)
    if len(stretch) >= _TELLING:
        return Surfaced("yes", f"it generated {len(stretch):,} of them in a row that its own prompt lacks", stretch)
    if len(stretch) >= _SUGGESTIVE:
        return Surfaced("unknown", f"it generated only {len(stretch)} of them in a row, which may be chance", stretch)
    doubts = {
        "only its last step's drafts have them, and it may have rejected those": len(accepted) < len(answer)
        and len(_longest_stretch(answer, apart, prompt)) >= _SUGGESTIVE,
        f"too little of its answer is stored to tell; {_LAST_TOKEN}": len(accepted) < _SUGGESTIVE,
        "its answer is not all on record": reader.in_gap or reader.status == "open" or np.any(answer == NO_TOKEN),
        "some exposed tokens are not known for sure": np.any(exposed == NO_TOKEN),
        "one exposed token is too little to look for": len(exposed) < _SUGGESTIVE,
    }
    if doubt := next((why for why, holds in doubts.items() if holds), None):
        return Surfaced("unknown", doubt)
    return Surfaced("no", f"it generated no two of them in a row that its own prompt lacks; {_LAST_TOKEN}")


def _longest_stretch(answer: Array, exposed: Array, prompt: Array) -> Array:
    """Of the answer, that is in the exposed tokens and not in the prompt. As characters, tokens are quick to search."""
    letters = {token: chr(index) for index, token in enumerate(set(answer.tolist()) - {NO_TOKEN}, 2)}

    def spelled(tokens: Array, otherwise: str) -> str:
        return "".join([letters.get(token, otherwise) for token in tokens.tolist()])

    said, secret, own = spelled(answer, "\0"), spelled(exposed, "\1"), spelled(prompt, "\1")
    start, best = 0, slice(0, 0)
    for stop in range(1, len(said) + 1):
        while said[start:stop] not in secret:
            start += 1
        if stop - start > best.stop - best.start and said[start:stop] not in own:
            best = slice(start, stop)
    return answer[best]
