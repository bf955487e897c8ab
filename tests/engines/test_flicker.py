"""Recording goes on and off all through the hardest legal traffic. Whatever a session has missed, it accuses nobody."""

import contextlib
import random
import threading

import pytest

import kvforensics
from kvforensics.collector.control import ControlClient
from kvforensics.collector.snapshot import take
from kvforensics.errors import BadInput, Fault
from tests.engines.isolation import isolated
from tests.engines.sglang import scenarios
from tests.engines.transformers import plans, test_legal
from tests.engines.vllm import engine, test_features, traffic
from tests.engines.vllm.test_connectors import connector
from tests.support import found

pytestmark = pytest.mark.engine

HARMLESS = {"cross-tenant-hit", "pool-smaller-than-context", "release-during-transfer"}


@contextlib.contextmanager
def flickering(folder, seconds, snapshot=None):
    """Each collector under the folder is switched at random, about so often. A snapshot is tried until one is taken."""
    chance = random.Random(0)
    done = threading.Event()

    def switch():
        while not done.wait(chance.uniform(0, 2 * seconds)):
            for capture in (pointer.parent for pointer in folder.glob("*/CONTROL")):
                with contextlib.suppress(BadInput, Fault), contextlib.closing(ControlClient(capture)) as remote:
                    remote.ask("stop")
                    if chance.random() < 0.8:
                        remote.ask("start")
                    if snapshot and not snapshot.exists():
                        take(capture, snapshot, [], 1 << 30, seconds=2)

    thread = threading.Thread(target=switch)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def check(*folders):
    capture = kvforensics.open(*folders)
    assert found(capture) == [], capture
    assert set(capture.hazards.kind) <= HARMLESS, capture.hazards.to_string()
    assert not capture.gaps.why.str.contains("failed|unknown").any(), set(capture.gaps.why)
    assert capture.gaps.why.str.contains("in flight").sum() >= 3, "it was to be stopped in mid-traffic"
    assert capture.requests.verified.map(len).any()


def check_ranks(folder):
    snapshot = kvforensics.open(folder)
    assert len(snapshot.tensors.pool.unique()) == 2 and snapshot.tensors.step.nunique() == 1
    assert not snapshot.gaps.why.str.contains("ranks").any()


@pytest.mark.parametrize("name", ["async-offload", "hybrid-forks-offload"])
def test_transformers(tmp_path, name):
    plan, count, _, _ = test_legal.SCENARIOS[name]
    plan = plan | {"requests": plans.traffic(count, cancelled=0), "batching": test_legal.TIGHT | plan["batching"]}
    with flickering(tmp_path, 0.3):
        plans.captured(tmp_path, plan, "--standby")
    check(tmp_path / "capture")


@pytest.mark.sglang
def test_sglang_with_transfers_and_retraction(tmp_path):
    with flickering(tmp_path, 1):
        isolated(scenarios.mixed, tmp_path, "1.0.1", 50, True, True, "--page-size", 4)
    check(tmp_path / "prefill", tmp_path / "decode")


@pytest.mark.sglang
def test_sglang_with_ranks(tmp_path):
    with flickering(tmp_path, 0.5, tmp_path / "snapshot"):
        isolated(scenarios.mixed, tmp_path, "0.5.19", 60, True, False, "--tp-size", 2)
    check(tmp_path / "server")
    check_ranks(tmp_path / "snapshot")


@pytest.mark.vllm
@pytest.mark.parametrize("name", ["tensor parallel", "recurrent"])
def test_vllm(tmp_path, name):
    release, options, _, _ = test_features.SET_UPS[name]
    snapshot = tmp_path / "snapshot" if "parallel" in name else None
    with flickering(tmp_path, 1, snapshot):
        engine.script(tmp_path, release, traffic.mixed(rounds=2), capture=["--standby"], **options)
    check(tmp_path / "llm")
    if snapshot:
        check_ranks(snapshot)


@pytest.mark.vllm
def test_vllm_with_a_window_and_a_host_tier(tmp_path):
    """Which group has a block is not known for one that was allocated before the session."""
    tier = connector("OffloadingConnector", cpu_bytes_to_use=4 << 20, block_size=32)
    options = {"model": "window", "blocks": 26, "plants": test_features.stand_ins("offloading")}
    with flickering(tmp_path, 1):
        served = engine.script(tmp_path, engine.NEW, traffic.mixed(rounds=2), kv_transfer_config=tier, **options)
    assert "external hit" in served.noted()
    check(tmp_path / "llm")
