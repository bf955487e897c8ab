"""What data: the text behind a finding. Nothing else in analysis turns a capture into text."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from kvforensics.analysis.reveal import log, recovery, surfacing
from kvforensics.analysis.reveal.detokenizer import Detokenizer
from kvforensics.analysis.reveal.exposed_data import exposure_of
from kvforensics.analysis.reveal.model import ModelFiles
from kvforensics.analysis.reveal.revelation import CONFIDENT, Revelation
from kvforensics.analysis.reveal.transcript import NO_TOKEN
from kvforensics.errors import BadInput

if TYPE_CHECKING:
    from kvforensics.analysis.capture import Capture

__all__ = ["Revelation", "reveal"]


def reveal(capture: "Capture", finding: str, model: str | os.PathLike[str], case: str | os.PathLike[str]) -> Revelation:
    """The text that a finding exposed. `model` is a folder or a hub name. The reveal is logged in `case`."""
    record = next((each for each in capture._summary["findings"] if each["id"] == finding), None)
    if record is None:
        raise BadInput(f"there is no finding {finding!r}; `.findings` lists them")
    if not record["writer"]:
        raise BadInput(f"{finding} has no text: what was read is no request's KV; choose a finding that has a writer")
    folder = log.case_folder(Path(case), capture.paths)
    exposure = exposure_of(record, capture._parts, capture._ranks)
    tokens, stored = exposure.tokens.copy(), exposure.tokens != NO_TOKEN
    if not stored.any() and not exposure.tensors:
        raise recovery.nothing_stored(record)

    files = ModelFiles(model)
    vocabulary, confidence = Detokenizer(files), stored.astype(float)
    vocabulary.check(tokens[stored])
    sources = np.where(stored, "tokens", "")
    if not stored.all() and exposure.tensors:
        try:
            recovery.recover(exposure.tensors, files, tokens, confidence)
        except BadInput:
            if not stored.any():
                raise
        sources[~stored & (tokens != NO_TOKEN)] = "kv"

    sure = np.where(confidence >= CONFIDENT, tokens, NO_TOKEN)
    surfaced = surfacing.surfaced(record, exposure, sure)
    revelation = Revelation(
        finding,
        vocabulary.text(sure, exposure.positions),
        surfaced.verdict,
        vocabulary.text(surfaced.stretch) if len(surfaced.stretch) else None,
        surfaced.reason,
        tuple(
            (position, None, None, 0.0, None)
            if token == NO_TOKEN
            else (position, token, vocabulary.piece(token), chance, source)
            for position, token, chance, source in zip(
                exposure.positions.tolist(), tokens.tolist(), confidence.tolist(), sources.tolist(), strict=True
            )
        ),
    )
    log.append(folder, capture.paths, record, str(model), int(np.count_nonzero(tokens != NO_TOKEN)))
    return revelation
