"""A server's ranks, each in a capture of its own, as on two hosts."""

import kvforensics
from tests.check.test_transfers import record
from tests.scenes import A, B, end, on, prefill, read
from tests.support import found


def traffic(stale=0):
    """b reads a's slots at its first `stale` positions."""
    events = [*prefill("a", A, 0, "acme"), on("release", "a", 0, 4), end("a"), *prefill("b", B, 4, "beta")]
    return [*events, *[read("b", 0, stale)] * bool(stale), end("b")]


def opened(folder, *ranks):
    paths = [
        record(folder / f"{index}.h5", events, server="s", rank=rank, ranks=2)
        for index, (rank, events) in enumerate(ranks)
    ]
    return kvforensics.open(*paths)


def test_one_finding_and_one_row_stand_for_all_ranks(tmp_path):
    capture = opened(tmp_path, (0, traffic(stale=2)), (1, traffic(stale=3)))
    assert found(capture) == [("foreign-read", "stale-pointer", "b", "a", [[0, 3]])]
    assert capture.requests[["request", "verdict", "exposed", "verified"]].values.tolist() == [
        ["a", "clean", True, [[0, 4]]],
        ["b", "leak", False, [[3, 4]]],
    ]
    assert capture.findings.pools.item() == capture.lineage("b").pool.unique().tolist() == ["1:kv", "2:kv"]
    assert "pool 1:kv and 1 more rank" in repr(capture)


def test_a_fault_on_the_second_rank_alone_is_the_requests(tmp_path):
    capture = opened(tmp_path, (0, traffic()), (1, traffic(stale=1)))
    assert capture.findings.pools.item() == ["2:kv"]
    assert capture.requests.verdict[capture.findings.reader_number.item()] == "leak"


def test_a_missing_rank_is_a_gap(tmp_path):
    capture = opened(tmp_path, (0, traffic()))
    assert {capture.verdict, *capture.requests.verdict} == {"inconclusive"}
    assert "only 1 of a server's 2 ranks" in capture.gaps.why.item()


def test_a_scheduler_says_how_many_ranks_are_missing(tmp_path):
    capture = kvforensics.open(record(tmp_path / "head.h5", [], server="s", ranks=2))
    assert "only 0 of a server's 2 ranks" in capture.gaps.why.item()


def test_the_id_that_the_client_saw_reaches_ranks_on_other_hosts(tmp_path):
    def labelled(**labels):
        return [each | labels if each["event"] == "request" and each["request"] == "b" else each for each in traffic(1)]

    capture = opened(tmp_path, (0, labelled(client_id="cmpl-7-0", tenant=None)), (1, labelled(client_id="cmpl-7")))
    assert capture.to_dict()["findings"][0]["reader"] == {"request": "cmpl-7", "tenant": "beta"}


def test_a_server_that_is_started_again_is_another(tmp_path):
    capture = opened(tmp_path, (0, traffic(stale=1)), (1, traffic(stale=1)), (0, traffic()), (1, traffic()))
    assert capture.requests.verdict.tolist() == ["clean", "leak", "clean", "clean"]
