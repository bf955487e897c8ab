"""Answers that repeat rare text which only another tenant had sent."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from kvforensics.events.runs import Array
from kvforensics.gateway.lifetimes import logged_times
from kvforensics.gateway.texts import plain_text
from kvforensics.no_capture.passages import WORD, passages

_MAX_READERS = 2  # what more tenants were answered may be a stock phrase


@dataclass(frozen=True)
class Echo:
    row: int  # of the answer, from 0
    source_row: int  # of the first prompt with that text
    start: int  # characters of the answer
    stop: int
    is_rare: bool  # few tenants were answered this text


def find_echoes(log: pd.DataFrame, prompts: pd.Series, answers: pd.Series) -> list[Echo]:
    """A row without a time may have come first or last, whichever makes the accusation weaker."""
    answered = [
        batch[["passage", "row"]] for batch in passages(answers[log["tenant"].notna() & prompts.notna()].dropna())
    ]
    if not any(map(len, answered)):
        return []
    tenants = pd.factorize(log["tenant"])[0]  # -1 for none
    starts = np.nan_to_num(np.fmin(*logged_times(log)), nan=-np.inf)
    ends = np.nan_to_num(np.fmax(*logged_times(log)), nan=np.inf)

    # A reader's next turn has the leaked answer in its history, so only what was sent by then counts.
    in_answers = np.concatenate([batch["passage"] for batch in answered])
    in_answers.sort()
    sent = (_among(batch, in_answers) for batch in passages(prompts.dropna()))
    sent = (batch.assign(tenant=tenants[batch["row"]], start=starts[batch["row"]]) for batch in sent)
    senders = _first_two_senders(pd.concat(map(_first_two_senders, sent)))
    is_first = ~senders.duplicated("passage")
    second_start = senders[~is_first].set_index("passage")["start"]
    first_senders = senders[is_first & (senders["tenant"] >= 0)]
    if first_senders.empty:
        return []
    in_prompts = np.sort(first_senders["passage"])
    hits = pd.concat(_among(batch, in_prompts).drop_duplicates() for batch in answered)
    hits = hits.merge(first_senders, on="passage", suffixes=("", "_sent"))
    hits = hits.assign(reader=tenants[hits["row"]], end=ends[hits["row"]])
    known_before = hits.loc[hits["end"] < hits["start"], "passage"]  # the model says it by itself
    hits = hits[(hits["reader"] != hits["tenant"]) & ~hits["passage"].isin(known_before)]
    hits = hits.assign(is_rare=hits.groupby("passage")["reader"].transform("nunique") <= _MAX_READERS)
    hits = hits[~(hits["passage"].map(second_start) <= hits["end"])]
    hits = hits[hits["is_rare"] == hits.groupby(["row", "row_sent"])["is_rare"].transform("any")]
    return list(_located(hits[["passage", "row", "row_sent", "is_rare"]], answers)) if len(hits) else []


def _among(batch: pd.DataFrame, sorted_hashes: Array) -> pd.DataFrame:
    """The `passage` and `row` of those that have one of these hashes."""
    hashes = batch["passage"].to_numpy()
    order = hashes.argsort()  # a search in order stays in the CPU's cache
    found = sorted_hashes.take(sorted_hashes.searchsorted(hashes[order]), mode="clip") == hashes[order]
    return batch[["passage", "row"]].iloc[np.sort(order[found])]


def _first_two_senders(sent: pd.DataFrame) -> pd.DataFrame:
    """Of each passage. So a system prompt that is in every row does not fill the memory."""
    senders = sent.sort_values(["start", "row"]).drop_duplicates(["passage", "tenant"])
    return senders.groupby("passage").head(2)


def _located(hits: pd.DataFrame, answers: pd.Series) -> Iterator[Echo]:
    placed = pd.concat(passages(answers[np.unique(hits["row"])])).merge(hits, on=["passage", "row"])
    spans = placed.groupby(["row", "row_sent", "is_rare"], as_index=False).agg({"first": "min", "last": "max"})
    for _, of_answer in spans.groupby("row"):
        words = list(WORD.finditer(plain_text(answers[of_answer["row"].iloc[0]])))
        for row, source_row, is_rare, first, last in of_answer.to_numpy().tolist():
            yield Echo(row, source_row, words[first].start(), words[last].end(), is_rare)
