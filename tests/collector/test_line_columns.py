"""Lines that are imported as columns give the same file, or the same error, as they do one at a time."""

import json

import h5py
import pytest

from kvforensics.collector import line_translator
from kvforensics.collector.importing import import_events
from kvforensics.errors import BadInput
from tests.check.histories import History, spelled_out
from tests.scenes import arrive, end, on, pool, prefill, read, write

START = [pool(), *prefill("a", [1, 2], 0), *(read("a", 0, 2) for _ in range(6))]


@pytest.fixture
def both_ways(tmp_path_factory, monkeypatch):
    """Asserts that the two agree. Returns the datasets or the error, and how many lines were taken one at a time."""
    monkeypatch.setattr("secrets.token_bytes", bytes)
    monkeypatch.setattr(line_translator, "_MIN_CHARACTERS_FOR_COLUMNS", 0)
    feed_line = line_translator.LineTranslator._feed_line
    singly = []
    monkeypatch.setattr(
        line_translator.LineTranslator, "_feed_line", lambda *arguments: singly.append(feed_line(*arguments))
    )

    def outcome(path, min_lines, tokens):
        monkeypatch.setattr(line_translator, "_MIN_LINES_FOR_COLUMNS", min_lines)
        folder = path.parent / f"capture-{min_lines}"
        singly.clear()
        try:
            count = import_events(path, folder, tokens)
        except BadInput as error:
            return str(error)
        with h5py.File(folder / "segment-000001.h5") as file:
            return count, {name: dataset[:].tobytes() for name, dataset in file.items()}

    def compare(lines, tokens=False):
        path = tmp_path_factory.mktemp("import") / "events"
        texts = (line if isinstance(line, str) else json.dumps(line) for line in lines)
        path.write_bytes("".join(text + "\n" for text in texts).encode(errors="surrogateescape"))
        expected = outcome(path, 10**9, tokens)
        assert outcome(path, 2, tokens) == expected
        return expected, len(singly)

    # Each part of a batch but the pool's is then long enough for columns.
    monkeypatch.setattr(line_translator, "_PARTS", 2)
    return compare


@pytest.mark.parametrize("seed", range(4))
def test_random_histories(both_ways, monkeypatch, seed):
    monkeypatch.setattr("kvforensics.collector.event_file._BATCH_CHARACTERS", 8000)
    monkeypatch.setattr("kvforensics.collector.line_columns._BLOCK_BYTES", 1000)
    monkeypatch.setattr("kvforensics.store.buffer._FULL_BYTES", 10_000)
    monkeypatch.setattr("kvforensics.events.retention.MAX_REQUESTS", 1)
    events = list(spelled_out(History(seed, mischief=0.3).events))
    for index, event in enumerate(events[::2]):
        event["t"] = index / 3
    (count, _), singly = both_ways(events, tokens=seed % 2)
    assert count == len(events)
    assert singly < count / 2


def test_ids_and_numbers_as_a_dataframe_writes_them(both_ways):
    reads = [read(17.0, 0.0, 2.0) | {"step": 3.0, "row": 0, "discarded": True, "t": 0, "tokens": None}] * 30
    (count, _), singly = both_ways([pool(), *prefill(17, [1, 2], 0), *reads])
    assert singly < 5 < count


def test_tokens_of_a_request_that_is_forgotten_meanwhile(both_ways, monkeypatch):
    monkeypatch.setattr("kvforensics.events.retention.MAX_REQUESTS", 1)
    more = [{"event": "tokens", "request": "a", "at": at, "tokens": [7]} for at in range(2, 6)]
    (count, _), _ = both_ways([*START, more[0], end("a"), more[1], arrive("b", [1]), end("b"), *more[2:]])
    assert count == len(START) + 7


@pytest.mark.parametrize(
    "line",
    [
        *(read("a", 0, 2) | {"slots": slots} for slots in ([[0]], [[2, 1]], [[-1, 1]], [[0, 10**6]], [[0, None]])),
        *(read("a", 0, 2) | {"slots": slots} for slots in ([None], [[0, 1.5]], [0, 1], None, [[0, 1, 2], [3]])),
        *(read("a", 0, 2) | {field: -1} for field in ("t", "step", "at", "row", "discarded", "pool")),
        *(read("a", 0, 2) | {field: float("nan")} for field in ("t", "step", "at")),
        *(read("a", 0, 2) | {field: None} for field in ("event", "at", "pool", "request")),
        *({"event": "tokens", "request": "a", "at": 2, "tokens": tokens} for tokens in ([0.5], [None], [[1]], None)),
        write("a", 0, 2, at=2**26),
        on("alloc", "later", 0, 2),
        on("alloc", "a", 0, 2, "other"),
        json.dumps(read("a", 0, 2)) * 2,
        json.dumps(read("a", 0, 2)).replace(", ", ",\n", 1),
        json.dumps(read("a", 0, 2) | {"note": "?"}).replace("?", "\udcff"),
    ],
)
def test_a_bad_line_is_refused_in_the_same_words(both_ways, line):
    error, _ = both_ways([*START, line, arrive("later", [1])])
    assert f"line {len(START) + 1}: " in error
