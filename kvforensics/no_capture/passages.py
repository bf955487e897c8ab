"""Hashes of the passages in a log's texts, many texts at a time."""

import re
from collections.abc import Iterator

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from kvforensics.events.runs import Array
from kvforensics.gateway.texts import plain_text

# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_CJK = "\u3040-\u30ff\u3400-\u9fff"
WORD = re.compile(rf"[{_CJK}]|[^\W{_CJK}]+(?:[-.@][^\W{_CJK}]+)*")
_CODE = re.compile(r"(?=.*\d)(?=.*[a-z]).{8}|.+@.+\.|(?:\d-?){9}")  # a key, an address or a long number
_PASSAGE_BYTES = 40  # about nine English words
_BATCH_CHARACTERS = 1 << 22


def passages(cells: pd.Series) -> Iterator[pd.DataFrame]:
    """Batches of each `passage`'s hash, its cell's `row`, and its `first` and `last` word there."""
    for _, batch in cells.groupby(cells.str.len().cumsum() // _BATCH_CHARACTERS):
        found = _passages([plain_text(cell) for cell in batch.tolist()])
        yield found.assign(row=batch.index.to_numpy()[found["row"]])


def _words(texts: list[str]) -> tuple[list[str], Array, Array]:
    """The distinct words; and for each word of the texts, which of those it is and which text it is in."""
    spaced = pc.ascii_split_whitespace(pa.array([text.encode(errors="replace") for text in texts], pa.large_string()))
    # Python sees each distinct run of characters only once.
    runs = spaced.flatten().dictionary_encode()
    words_of_run = pa.array(map(WORD.findall, runs.dictionary.to_pylist()), pa.large_list(pa.large_string()))
    by_run = words_of_run.take(runs.indices)
    words = by_run.flatten().dictionary_encode()
    rows = spaced.value_parent_indices().take(by_run.value_parent_indices())
    return [word.casefold() for word in words.dictionary.to_pylist()], words.indices.to_numpy(), rows.to_numpy()


def _passages(texts: list[str]) -> pd.DataFrame:
    """A code is a passage by itself."""
    distinct, words, rows = _words(texts)
    hashes = np.array([hash(word) for word in distinct], np.int64)[words]
    sizes = np.array([len(word.encode()) for word in distinct], np.int64)[words]
    is_code = np.array([len(word) > 5 and bool(_CODE.match(word)) for word in distinct], bool)[words]

    # A sum over neighbouring pairs keeps the words' order.
    sums = np.append(0, pd.util.hash_array(3 * hashes[:-1] + hashes[1:]).view(np.int64).cumsum())
    ends = sizes.cumsum()
    lasts = np.searchsorted(ends, ends - sizes + _PASSAGE_BYTES)
    firsts = np.flatnonzero((lasts > np.arange(len(words))) & (np.append(rows, -1)[lasts] == rows))
    lasts = lasts[firsts]
    codes = np.flatnonzero(is_code)
    passage = np.append(sums[lasts] - sums[firsts], hashes[codes])
    firsts, lasts = np.append(firsts, codes), np.append(lasts, codes)
    row = rows[firsts]
    row_start = np.searchsorted(rows, np.arange(len(texts)))[row]
    return pd.DataFrame({"passage": passage, "row": row, "first": firsts - row_start, "last": lasts - row_start})
