"""Answers that repeat rare text which only another tenant had sent. Texts are compared by hashes of their passages."""

import re
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pandas as pd

from kvforensics.events.runs import Array
from kvforensics.gateway import texts
from kvforensics.gateway.values import seconds

# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_CJK = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_CJK}]|[^\W{_CJK}]+(?:[-.@][^\W{_CJK}]+)*")
_CODE = re.compile(r"(?=.*\d)(?=.*[a-z]).{8}|.+@.+\.|(?:\d-?){9}")  # a key, an address or a long number
_PASSAGE_BYTES = 40  # about nine English words
_MAX_READERS = 2  # what more tenants were answered is a stock phrase


@dataclass(frozen=True)
class Echo:
    row: int  # of the answer, from 0
    source_row: int  # of the first prompt with that text
    start: int  # characters of the answer
    stop: int


def _passages(words: list[str]) -> tuple[Array, Array, Array]:
    """Each one's hash, its first word and its last. A code is a passage by itself."""
    hashes = np.fromiter(map(hash, words), np.int64, len(words))
    pairs = np.fromiter(map(hash, pairwise(words)), np.int64)
    sums = np.append(0, pairs.cumsum())
    ends = np.cumsum([len(word.encode()) for word in words], dtype=np.int64)
    lasts = np.searchsorted(ends, np.append(0, ends[:-1])[: len(words)] + _PASSAGE_BYTES)
    firsts = np.flatnonzero((lasts < len(words)) & (lasts > np.arange(len(words))))
    codes = np.array([index for index, word in enumerate(words) if len(word) > 5 and _CODE.match(word)], np.int64)
    lasts = lasts[firsts]
    return np.append(sums[lasts] - sums[firsts], hashes[codes]), np.append(firsts, codes), np.append(lasts, codes)


def _hashes(cell: str) -> Array:
    return _passages([word.casefold() for word in _WORD.findall(texts.plain_text(cell))])[0]


def _occurrences(cells: pd.Series, among: Array | None = None) -> pd.DataFrame:
    """A row for each passage of each cell. `among` is sorted, and keeps long prompts from filling the memory."""
    found = []
    for cell in cells:
        hashes = np.unique(_hashes(cell))
        if among is not None:
            hashes = hashes[among.take(np.searchsorted(among, hashes), mode="clip") == hashes]
        found.append(hashes)
    rows = cells.index.to_numpy().repeat([len(hashes) for hashes in found])
    return pd.DataFrame({"passage": np.concatenate([np.zeros(0, np.int64), *found]), "row": rows})


def find_echoes(log: pd.DataFrame, prompts: pd.Series, answers: pd.Series) -> list[Echo]:
    """A row without a time may have come first or last, whichever makes the accusation weaker."""
    has_tenant = log["tenant"].notna()
    answered = _occurrences(answers[has_tenant & prompts.notna()].dropna())
    if answered.empty:
        return []
    sent = _occurrences(prompts.dropna(), np.unique(answered["passage"]))
    tenants = pd.factorize(log["tenant"])[0]  # -1 for none
    known = pd.DataFrame({name: seconds(log[name]) for name in ("time", "ended") if name in log}, index=log.index)
    starts = known.min(axis=1).fillna(-np.inf).to_numpy(float)
    ends = known.max(axis=1).fillna(np.inf).to_numpy(float)

    # A reader's next turn has the leaked answer in its history, so only what was sent by then counts.
    sent = sent.assign(tenant=tenants[sent["row"]], start=starts[sent["row"]]).sort_values("start", kind="stable")
    senders = sent.drop_duplicates(["passage", "tenant"])
    is_first = ~senders.duplicated("passage")
    second_start = senders[~is_first].groupby("passage")["start"].min()
    hits = answered.merge(senders[is_first & (senders["tenant"] >= 0)], on="passage", suffixes=("", "_sent"))
    hits = hits.assign(reader=tenants[hits["row"]], end=ends[hits["row"]])
    known_before = hits.loc[hits["end"] < hits["start"], "passage"]  # the model says it by itself
    hits = hits[(hits["reader"] != hits["tenant"]) & ~hits["passage"].isin(known_before)]
    hits = hits[hits.groupby("passage")["reader"].transform("nunique") <= _MAX_READERS]
    hits = hits[~(hits["passage"].map(second_start) <= hits["end"])]
    by_pair = hits.groupby(["row", "row_sent"], as_index=False).agg({"passage": list})
    return [
        Echo(row, source_row, *_span(answers[row], np.array(passages)))
        for row, source_row, passages in by_pair.to_numpy().tolist()
    ]


def _span(cell: str, passages: Array) -> tuple[int, int]:
    words = list(_WORD.finditer(texts.plain_text(cell)))
    hashes, firsts, lasts = _passages([word[0].casefold() for word in words])
    repeated = np.isin(hashes, passages)
    return words[firsts[repeated].min()].start(), words[lasts[repeated].max()].end()
