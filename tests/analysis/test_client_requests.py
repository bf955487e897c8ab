import pytest

import kvforensics
from kvforensics.analysis.scope.client_requests import client_requests
from tests.scenes import A, arrive, end, pool
from tests.support import imported


def server(folder, name, t, status):
    folder.mkdir()
    return imported(folder, [each | {"t": t} for each in (pool(name), arrive("a", A), end("a", status))]).paths[0]


@pytest.mark.parametrize(
    ("status", "later", "requests"),
    [("rejected", 1, 1), ("rejected", 60, 2), ("finished", 1, 2)],
    ids=["other side", "retried later", "id used again"],
)
def test_an_id_that_comes_again_is_one_request_only_across_a_refusal(tmp_path, status, later, requests):
    paths = server(tmp_path / "1", "prefill", 100, status), server(tmp_path / "2", "decode", 100 + later, "aborted")
    assert len(client_requests(kvforensics.open(*paths).analysis, [])) == requests


def test_a_retry_at_the_server_that_refused_is_another_request(tmp_path):
    tries = [each | {"t": t} for t in (100, 101) for each in (arrive(t, A, client_id="a"), end(t, "rejected"))]
    assert len(client_requests(imported(tmp_path, [pool() | {"t": 99}, *tries]).analysis, [])) == 2
