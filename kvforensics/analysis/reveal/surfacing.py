"""Whether the reader's answer repeats any of the exposed text."""

from typing import NamedTuple

import numpy as np

from kvforensics.analysis.results import Finding
from kvforensics.analysis.reveal.exposed_data import ExposedData
from kvforensics.analysis.reveal.transcript import NO_TOKEN
from kvforensics.check.results import FOREIGN
from kvforensics.events.model import NO_NUMBERS
from kvforensics.events.runs import Array

# Lengths of a match, in tokens. Unrelated texts often share two or three.
_CONCLUSIVE = 4
_SUGGESTIVE = 2
_LAST_TOKEN = "a request's last generated token is never stored"


class Surfaced(NamedTuple):
    verdict: str
    reason: str
    tokens: Array = NO_NUMBERS


def check_surfaced(finding: Finding, data: ExposedData, exposed: Array) -> Surfaced:
    """`exposed` has only the tokens that are known for sure."""
    if finding.kind != FOREIGN:
        return Surfaced("no", "these tokens are the reader's own")
    if finding.contained:  # the capture also has the tokens that the guard held back
        return Surfaced("no", "the guard stopped the answer before any token computed from them left the engine")
    reader = data.reader
    _, tokens = data.reader_transcript.as_of()
    prompt, answer = np.split(tokens, [reader.prompt_length])
    if np.all(tokens == NO_TOKEN):
        return Surfaced("unknown", "the reader's tokens are not stored; look for the text in the response that it got")
    if not reader.prompt_length or np.any(prompt == NO_TOKEN):
        return Surfaced("unknown", "the reader's prompt is not all on record, so what it repeats cannot be told apart")

    accepted = answer[: len(answer) - data.reader_transcript.pending_drafts(reader.prompt_length)]
    separated = _separated(data, exposed)
    match = _longest_match(accepted, separated, prompt)
    if len(match) >= _CONCLUSIVE:
        return Surfaced("yes", f"it generated {len(match):,} of them in a row that its own prompt lacks", match)
    if len(match) >= _SUGGESTIVE:
        return Surfaced("unknown", f"it generated only {len(match)} of them in a row, which may be chance", match)
    if len(accepted) < len(answer) and len(_longest_match(answer, separated, prompt)) >= _SUGGESTIVE:
        return Surfaced("unknown", "only its last step's drafts have them, and it may have rejected those")
    if len(accepted) < _SUGGESTIVE:
        return Surfaced("unknown", f"too little of its answer is stored to tell; {_LAST_TOKEN}")
    if reader.in_gap or reader.status == "open" or np.any(answer == NO_TOKEN):
        return Surfaced("unknown", "its answer is not all on record")
    if np.any(exposed == NO_TOKEN):
        return Surfaced("unknown", "some exposed tokens are not known for sure")
    if len(exposed) < _SUGGESTIVE:
        return Surfaced("unknown", "one exposed token is too little to look for")
    return Surfaced("no", f"it generated no two of them in a row that its own prompt lacks; {_LAST_TOKEN}")


def check_logged_answer(data: ExposedData, exposed: Array, prompt: Array, answer: Array) -> Surfaced:
    """It never says no: a gateway may cut or change an answer, and its tokens need not be those that were generated."""
    match = _longest_match(answer, _separated(data, exposed), prompt)
    if len(match) >= _CONCLUSIVE:
        return Surfaced(
            "yes", f"its answer in the log has {len(match):,} of them in a row that its prompt lacks", match
        )
    return Surfaced(
        "unknown", f"its answer in the log has no {_CONCLUSIVE} of them in a row; read it for less than that"
    )


def _separated(data: ExposedData, exposed: Array) -> Array:
    """No match may span a jump in the exposed positions."""
    return np.insert(exposed, np.flatnonzero(np.diff(data.positions) != 1) + 1, NO_TOKEN)


def _longest_match(answer: Array, exposed: Array, prompt: Array) -> Array:
    """The longest stretch of the answer that is in the exposed tokens and not in the prompt."""
    # With one character for each token, Python's substring search does the work.
    characters = {token: chr(index) for index, token in enumerate(set(answer.tolist()) - {NO_TOKEN}, 2)}

    def encode(tokens: Array, unknown: str) -> str:
        return "".join([characters.get(token, unknown) for token in tokens.tolist()])

    answer_text = encode(answer, "\0")
    exposed_text = encode(exposed, "\1")
    prompt_text = encode(prompt, "\1")
    start = 0
    best = answer[:0]
    for stop in range(1, len(answer) + 1):
        while answer_text[start:stop] not in exposed_text:
            start += 1
        if stop - start > len(best) and answer_text[start:stop] not in prompt_text:
            best = answer[start:stop]
    return best
