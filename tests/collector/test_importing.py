import gzip
import json

import pytest

import kvforensics
from kvforensics.collector.importing import import_events
from tests.scenes import A_HAS_LEFT, arrive, copy, end, incident, on, pool, prefill, read, write
from tests.support import found, imported, stored_bytes

TEXT = "".join(json.dumps(event) + "\n" for event in incident())


def from_bytes(folder, data):
    (folder / "events").write_bytes(data)
    import_events(folder / "events", folder / "capture")
    return kvforensics.open(folder / "capture")


@pytest.mark.slow
@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n\r\n").encode(),
        TEXT.strip().encode(),
        TEXT.replace('"event"', '"host": [1], "event"').encode(),
        gzip.compress(TEXT.encode()),
        b"".join(line.encode("utf-8-sig") for line in TEXT.splitlines(keepends=True)),
    ],
    ids=["bom", "utf-16", "crlf", "no last newline", "unknown fields", "gzip", "files joined"],
)
def test_files_as_people_make_them(tmp_path, data):
    capture = from_bytes(tmp_path, data)
    assert found(capture) == [("foreign-read", "unfilled-page", "b", "a", [[1, 39]])]
    assert capture.gaps.empty


@pytest.mark.parametrize("spelling", ["17", "17.0"])
def test_a_number_is_the_same_request_as_its_digits(tmp_path, spelling):
    capture = from_bytes(tmp_path, TEXT.replace('"b"', '"17"', 1).replace('"b"', spelling).encode())
    assert capture.findings.reader.tolist() == ["17"]


@pytest.mark.slow
def test_a_prompt_of_a_million_tokens_in_pages_of_one(tmp_path):
    runs = [[slot, slot + 1] for slot in range(2**20, 0, -1)]
    events = [pool(slots=2**21, page=1), arrive("a", range(2**20)), write("a", 0, 0) | {"slots": runs}]
    capture = imported(tmp_path, [*events, read("a", 0, 0) | {"slots": [*runs[:-1], runs[0]]}])
    assert capture.requests[["verified", "wrong"]].values.tolist() == [[[[0, 2**20 - 1]], [[2**20 - 1, 2**20]]]]


def test_a_last_line_that_is_cut_off_is_a_gap(tmp_path):
    capture = from_bytes(tmp_path, TEXT[:-20].encode())
    assert capture.verdict == "leak"
    assert capture.gaps.why.tolist() == [f"the file ends in the middle of line {len(incident())}"]


@pytest.mark.parametrize(
    ("event", "message"),
    [
        ({"event": "raed"}, "did you mean 'read'"),
        ({"pool": "kv"}, '"event" is missing'),
        ([], "not an object"),
        (pool(), "declared twice"),
        (pool("huge", slots=2**40), '"slots" must be a whole number from 1 to 268,435,456'),
        (arrive("a", [1]), "declared twice"),
        (arrive("b", ["secret"]), '"tokens" must be a list of token ids'),
        (read("nobody", 0, 4), "request 'nobody' is not declared"),
        (read("a", 0, 4, pool="KV"), "did you mean 'kv'"),
        (read("a", 60, 65), r"the run \[60, 65\]"),
        (read("a", 4, 0), r"the run \[4, 0\]"),
        (read("a", 0, 4, at=-1), '"at" must be'),
        (read("a", 0, 4) | {"slots": [0, 4]}, r"\[start, stop\) pairs"),
        (on("read", "a", 0, 4), '"at" is missing'),
        (copy("a", 0, 4, 8) | {"from_slots": [[0, 3]]}, "has 3 slots"),
        (end("a", "done"), "finished, aborted, rejected"),
        (end("a") | {"t": 1.7e12}, "not milliseconds"),
    ],
)
def test_a_bad_event_is_named_by_line_and_field_and_leaves_no_capture(tmp_path, event, message):
    with pytest.raises(kvforensics.BadInput, match=f"line {len(A_HAS_LEFT) + 1}: .*{message}") as refusal:
        imported(tmp_path, [*A_HAS_LEFT, event])
    assert "secret" not in str(refusal.value)
    assert not (tmp_path / "capture").exists()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "no events"),
        (b"{]\n", "line 1: not JSON"),
        (b'{"\xff": 1}\n', "not UTF-8"),
        (gzip.compress(TEXT.encode())[:-8] + bytes(8), "its end"),
        (b"\x28\xb5\x2f\xfd", "zstd -dc"),
        (f"[{TEXT[:-1]}]".replace("\n", ",").encode(), "no list around them"),
    ],
)
def test_a_bad_file(tmp_path, data, message):
    with pytest.raises(kvforensics.BadInput, match=message):
        from_bytes(tmp_path, data)


def test_tokens_and_salts_are_stored_only_as_keyed_digests_unless_asked_for(tmp_path):
    token = 123_456_789
    events = [pool(), *prefill("a", [token], 0), arrive("b", [1], salt="pepper", context="my-adapter")]
    for name, tokens in (("default", False), ("asked", True)):
        imported(tmp_path / name, events, tokens)
        data = stored_bytes(tmp_path / name / "capture")
        assert (token.to_bytes(8, "little") in data) == tokens
        assert b"pepper" not in data
        assert b"my-adapter" not in data
