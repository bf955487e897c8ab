"""`vllm serve`: each response is known by the id that its client saw, and recording changes no answer."""

import pytest

import kvforensics
from tests.engines.isolation import isolated
from tests.engines.vllm import scenarios
from tests.engines.vllm.engine import Run
from tests.support import cli, found

pytestmark = [pytest.mark.engine, pytest.mark.vllm]


def check_clean(capture, replies):
    assert capture.verdict == "clean", capture
    assert set(capture.hazards.kind) <= {"cross-tenant-hit"}, capture
    requests = capture.requests
    assert set(zip(requests.request, requests.tenant, strict=True)) == {
        (each["id"], each["tenant"]) for each in replies
    }
    assert set(requests.query("status == 'aborted'").request) == {each["id"] for each in replies if not each["answers"]}


@pytest.mark.core
def test_two_hundred_mixed_requests_are_clean_and_unchanged(tmp_path):
    replies = isolated(scenarios.mixed, tmp_path, "server", 200, {})
    served = Run(tmp_path, "server")
    assert served.noted() >= {"local hit", "chunk", "preemption", "ahead"}
    check_clean(served.capture, replies)
    doctor = cli("doctor", "--log", tmp_path / "server.log")
    assert (doctor.returncode, doctor.stdout.splitlines()[0]) == (0, "vllm 0.35.0")
    plain = isolated(scenarios.mixed, tmp_path, "plain", 60, {"capture": None})
    assert [each["answers"] for each in replies[:60]] == [each["answers"] for each in plain]


def test_data_parallel_replicas_and_their_dummy_runs(tmp_path):
    """Replicas keep in step only if the model has experts."""
    options = {"model": "latent", "plants": {"stand_ins.latent_attention": {}}}
    replies = isolated(
        scenarios.mixed, tmp_path, "server", 20, options | {"data_parallel_size": 2, "api_server_count": 1}
    )
    served = Run(tmp_path, "server")
    assert "dummy run" in served.noted()
    check_clean(served.capture, replies)
    assert sorted(served.capture.coverage.index) == ["kv-dp0", "kv-dp1"]


def test_ray_with_one_capture_for_each_pod(tmp_path):
    replies = isolated(scenarios.ray_pods, tmp_path, 6)
    whole = kvforensics.open(*(tmp_path / name for name in ("pod-1", "pod-2", "server")))
    assert whole.verdict == "clean", whole
    assert sorted(whole.coverage.index) == ["kv-tp0", "kv-tp1"]
    assert set(zip(whole.requests.request, whole.requests.tenant, strict=True)) == {
        (each["id"], each["tenant"]) for each in replies
    }
    for names, recorded in ((("server", "pod-2"), 1), (("server",), 0)):
        part = kvforensics.open(*(tmp_path / name for name in names))
        assert (part.verdict, found(part)) == ("inconclusive", [])
        assert part.gaps.why[0].startswith(f"only {recorded} of a server's 2 ranks were recorded")


def test_a_flight_recorder_alerts_and_exports_while_the_server_runs(tmp_path):
    seen = isolated(scenarios.in_flight, tmp_path)
    acme, beta, cedar = (seen["replies"][tenant] for tenant in ("acme", "beta", "cedar"))
    assert cedar["choices"][0]["token_ids"] != acme["choices"][0]["token_ids"]
    assert (seen["alert"]["reader"]["request"], seen["alert"]["writer"]["request"]) == (cedar["id"], beta["id"])
    assert seen["counted"] == 1
    for name in ("flight", "incident"):
        assert found(kvforensics.open(tmp_path / name)) == [
            ("foreign-read", "cache-key", cedar["id"], beta["id"], [[0, 15], [16, 32]])
        ]
