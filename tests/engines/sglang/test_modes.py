"""What is modelled follows from what the engine has built and run, whatever its flags said."""

import json

import pytest

import kvforensics
from tests.engines.sglang import features
from tests.engines.sglang.servers import RIG, SOURCES, environment, isolated
from tests.engines.sglang.test_features import check
from tests.support import ROOT, found, run

pytestmark = [pytest.mark.engine, pytest.mark.sglang]


@pytest.mark.parametrize("release", ["0.5.19", "0.5.22", "1.0.1"])
def test_nextn_is_refused_on_older_releases_where_the_draft_model_makes_it_frozen_kv_mtp(tmp_path, release):
    settings = environment(release)
    settings["PYTHONPATH"] += f":{ROOT}"
    process = run(RIG / "bin/python", SOURCES / "resolved.py", RIG / "models", tmp_path, env=settings)
    assert process.returncode == 0, process.stderr
    refusal = None if release == "1.0.1" else "drafts that read the target's KV, before 1.0.1"
    assert json.loads(process.stdout.splitlines()[-1]) == {"eagle": None, "assistant": refusal}


def test_context_parallelism_whose_size_the_model_chose_is_not_recorded_on_an_older_release(tmp_path):
    set_up = "sparse dsa --tp-size 2 --enable-prefill-cp --cp-strategy interleave"
    isolated(features.started, tmp_path, "0.5.22", set_up)
    capture = kvforensics.open(tmp_path / "server")
    assert capture.verdict == "inconclusive"
    assert set(capture.gaps.why) == {
        "SGLang runs with pipeline or context parallelism before 1.0.1, which is not modelled"
    }


@pytest.mark.parametrize("release", ["0.5.19", "1.0.1"])
def test_a_stray_write_from_the_buffers_of_a_breakable_prefill_graph(tmp_path, release):
    """The model also shifts its positions in place, in prefill graphs, decode graphs and eager steps."""
    replies = isolated(features.prefill_graphs, tmp_path, release, "tiny padding graphs prefill_graphs shifted")
    assert replies["a-again"]["meta_info"]["cached_tokens"] == 26
    prefills = [line for line in (tmp_path / "server.log").read_text().splitlines() if "Prefill batch" in line]
    assert any("graph: True" in line for line in prefills)
    capture = kvforensics.open(tmp_path / "server")
    unwritten, overwritten = found(capture)
    assert (unwritten[2], unwritten[4]) == ("b-padded", [[0, 1]])
    assert overwritten == ("foreign-read", "stray-write", "a-again", "b-padded", [[5, 6]])
    assert capture.gaps.empty
    assert set(capture.requests.query("verdict != 'clean'").request) == {"b-padded", "a-again"}


def test_data_parallel_attention_with_converted_and_idle_steps(tmp_path):
    set_up = "latent padding graphs even --tp-size 2 --attn-dp-size 2"
    replies = isolated(features.data_parallel, tmp_path, "1.0.1", set_up)
    assert replies["a-again"]["meta_info"]["cached_tokens"] == 69
    right, spoiled = (replies[name]["meta_info"]["output_token_logprobs"][0][0] for name in ("a-first", "a-again"))
    assert spoiled != pytest.approx(right, abs=1e-4), "the padding was to change the KV"
    assert "a decode step ran as a prefill" in (tmp_path / "server.log").read_text()
    capture = kvforensics.open(tmp_path / "server")
    check(capture, ("blank-read", "stray-write", "a-again", None, [[5, 6]]))
    assert capture.findings.pool.item() == "kv-dp1"


def test_a_streaming_session_that_keeps_its_row_is_clean(tmp_path):
    replies = isolated(features.streaming_session, tmp_path, "1.0.1")
    assert replies["a-2"]["meta_info"]["cached_tokens"] == 29, "it was to go on in the middle of a page"
    check(kvforensics.open(tmp_path / "server"))
