"""The text behind a finding, from stored tokens, from stored KV, or else from the gateway's log."""

import os
from pathlib import Path

import numpy as np

from kvforensics.analysis.core import Analysis
from kvforensics.analysis.results import Finding
from kvforensics.analysis.reveal import log, recovery
from kvforensics.analysis.reveal.detokenizer import Detokenizer
from kvforensics.analysis.reveal.exposed_data import exposed_data
from kvforensics.analysis.reveal.logged_prompt import LoggedPrompts
from kvforensics.analysis.reveal.model import ModelFiles
from kvforensics.analysis.reveal.prompt_encoding import PromptEncoder
from kvforensics.analysis.reveal.revelation import CONFIDENT, RevealedText, RevealedToken
from kvforensics.analysis.reveal.surfacing import check_logged_answer, check_surfaced
from kvforensics.analysis.reveal.transcript import NO_TOKEN
from kvforensics.errors import BadInput


def reveal(
    analysis: Analysis, finding_id: str, model: str | os.PathLike[str], case: str | os.PathLike[str]
) -> RevealedText:
    """`model` is a folder or a hub name. The reveal is logged in the folder `case`."""
    finding = analysis.finding(finding_id)
    if not finding.writer:
        raise BadInput(
            f"{finding.id} has no text: what was read is no request's KV; choose a finding that has a writer"
        )
    folder = log.case_folder(Path(case), analysis.paths)
    exposed = exposed_data(analysis, finding)
    tokens = exposed.tokens.copy()
    stored = tokens != NO_TOKEN
    writer = analysis.index.requests[finding.writer_number or 0]
    in_prompt = exposed.positions < writer.prompt_length
    logged = None
    if not stored.any() and not exposed.tensors:
        logged = LoggedPrompts(analysis, analysis.attribution.alignment) if analysis.attribution else None
        if not (logged and in_prompt.any() and logged.has(writer)):
            raise _nothing_stored(finding)

    files = ModelFiles(model)
    detokenizer = Detokenizer(files)
    detokenizer.check(tokens[stored])
    confidence = stored.astype(float)
    checked = None
    if logged:
        prompt, checked = logged.of(writer, PromptEncoder(files, detokenizer))
        tokens[in_prompt] = prompt[exposed.positions[in_prompt]]
        confidence[in_prompt] = CONFIDENT  # shown, but never certain
    elif not stored.all() and exposed.tensors:
        try:
            recovery.recover(exposed.tensors, files, tokens, confidence)
        except BadInput:
            if not stored.any():
                raise

    rows = []
    for index, position in enumerate(exposed.positions.tolist()):
        token = tokens.item(index)
        if token == NO_TOKEN:
            rows.append(RevealedToken(position))
        else:
            source = "tokens" if stored[index] else "log" if logged else "kv"
            rows.append(RevealedToken(position, token, detokenizer.piece(token), confidence.item(index), source))
    sure = np.where(confidence >= CONFIDENT, tokens, NO_TOKEN)
    surfaced = check_surfaced(finding, exposed, sure)
    reader = analysis.index.requests[finding.reader_number]
    if logged and surfaced.verdict == "unknown" and (exchange := logged.exchange(reader, detokenizer)):
        surfaced = check_logged_answer(exposed, sure, *exchange)
    text = detokenizer.text(sure, exposed.positions)
    surfaced_text = detokenizer.text(surfaced.tokens) if len(surfaced.tokens) else None
    log.append(folder, analysis.paths, finding, str(model), int(np.count_nonzero(tokens != NO_TOKEN)))
    return RevealedText(finding.id, text, surfaced.verdict, surfaced_text, surfaced.reason, tuple(rows), checked)


def _nothing_stored(finding: Finding) -> BadInput:
    if finding.recurrent:
        return BadInput(
            f"{finding.id} read a recurrent state, which gives no tokens back; capture again with `--tokens`"
        )
    return BadInput(
        f"the capture has neither the tokens nor the KV that {finding.id} exposed; capture again with `--tokens`, "
        "or with `--tensors findings` (`--tensors all` if the slots are soon reused, or it takes two captures to show),"
        " or give --tenants a gateway's log that has the prompts"
    )
