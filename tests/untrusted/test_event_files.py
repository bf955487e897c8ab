"""Whatever a file of events holds, `import` names a line, or makes a capture that opens."""

import gzip
import json
import re
import tempfile
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import kvforensics
from kvforensics.collector.event_file import _OTHER_FORMATS
from kvforensics.collector.importing import import_events
from tests.scenes import A_HAS_LEFT, fingerprint, incident, on
from tests.support import found

pytestmark = pytest.mark.slow
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)

EVENTS = [
    *A_HAS_LEFT[:-2],
    fingerprint(0, [5, "six", 0, 8]),
    on("transfer_start", "a", 0, 4, transfer=7),
    {"event": "transfer_end", "transfer": 7},
    {"event": "tokens", "request": "a", "at": 4, "tokens": [9]},
    *(on(name, "a", 8, 12) for name in ("share", "scrub", "nan")),
    {"event": "gap", "why": "a test", "pool": "kv", "slots": [[4, 8]]},
    *incident()[:2],
    *(each for each in incident()[2:] if each.get("request") == "b"),
]
TEXT = "".join(json.dumps(each) + "\n" for each in incident()).encode()
OPTIONAL = ["t", "step", "row", "discarded", "warm", "context_length", "tenant", "salt", "context", "client_id"]
numbers = (
    st.integers(-2, 70) | st.sampled_from([2**26, 2**31, 2**32, 2**63, 2**64, -(2**63) - 1, 10**400]) | st.floats()
)
words = st.text(st.characters(), max_size=6) | st.sampled_from(["a", "b", "kv", "decode", "read", "copy", "\ud800"])
values = st.recursive(
    st.none() | st.booleans() | numbers | words, lambda inner: st.lists(inner, max_size=3), max_leaves=6
)
values |= st.lists(st.lists(st.integers(0, 64), min_size=2, max_size=2).map(sorted), max_size=3) | st.just({})


def opened(data):
    """The capture, or the words in which the file was refused."""
    with tempfile.TemporaryDirectory() as name:
        Path(name, "events").write_bytes(data)
        try:
            import_events(Path(name, "events"), Path(name, "capture"))
        except kvforensics.BadInput as error:
            assert not Path(name, "capture").exists()
            return str(error)
        capture = kvforensics.open(Path(name, "capture"))
        assert not capture.gaps.why.str.contains("damaged|makes no sense").any()
        assert repr(capture) and len(capture.requests) == capture.to_dict()["coverage"]["requests"]
        return capture


@seeded
@given(st.data())
def test_any_value_in_any_field(data):
    index = data.draw(st.integers(0, len(EVENTS) - 1))
    field = data.draw(st.sampled_from([*EVENTS[index], *OPTIONAL]))
    events = [*EVENTS[:index], EVENTS[index] | {field: data.draw(values)}, *EVENTS[index + 1 :]]
    result = opened("".join(json.dumps(each) + "\n" for each in events).encode())
    if isinstance(result, str):
        assert int(re.search(r"line (\d+): ", result)[1]) >= index + 1
        assert re.search(r'"\w+"|declared|no event', result)


@seeded
@given(st.permutations(EVENTS[2:13]))
def test_events_in_any_order(events):
    result = opened("".join(json.dumps(each) + "\n" for each in [*EVENTS[:2], *events]).encode())
    assert not isinstance(result, str)
    assert result.verdict != "clean"  # one of them is a gap


@seeded
@given(st.booleans(), st.integers(0, len(TEXT)), st.integers(0, 9), st.binary(max_size=9))
@example(False, 0, 0, b"PK\x03\x04")
def test_any_bytes_anywhere(zipped, at, removed, added):
    data = gzip.compress(TEXT, mtime=0) if zipped else TEXT
    at %= len(data)
    result = opened(changed := data[:at] + added + data[at + removed :])
    if other := [what for head, what in _OTHER_FORMATS.items() if changed.startswith(head)]:
        assert result.endswith(f"events is {other[0]}")
    elif isinstance(result, str):
        assert "events" in result and re.search(r"line \d|gzip", result)
    elif zipped:  # its checksum lets no change through
        assert result.verdict != "clean"


@seeded
@given(st.booleans(), st.floats(0.2, 1))
def test_a_file_cut_anywhere_accuses_nobody_else(zipped, share):
    data = gzip.compress(TEXT, mtime=0) if zipped else TEXT
    kept = data[: int(len(data) * share)]
    if isinstance(result := opened(kept), str):
        assert zipped and "line 1" in result
    else:
        assert found(result) in ([], [("foreign-read", "unfilled-page", "b", "a", [[1, 39]])])
        whole_lines = kept == data or (not zipped and kept.rstrip().endswith(b"}"))
        assert result.gaps.empty == whole_lines
