"""Legal traffic is clean in each set-up, and the engine's own account says that each feature occurred."""

import json
import re

import pytest

from kvforensics.engines.vllm import allow_list, modes
from tests.engines.vllm import traffic
from tests.engines.vllm.engine import LEGACY, MODELS, NEW, OLD, RIG, SOURCES, environment, script
from tests.engines.vllm.traffic import prompt, request
from tests.support import ROOT, cli, found, run

pytestmark = [pytest.mark.engine, pytest.mark.vllm]

ALWAYS = {"local hit", "chunk", "preemption"}
DRAFTS = {"acceptance", "rejection"}


def stand_ins(*names):
    return {f"stand_ins.{name}": {} for name in names}


def ngrams(method):
    return {"method": method, "num_speculative_tokens": 3, "prompt_lookup_max": 2, "prompt_lookup_min": 1}


def layout(name):
    return {"VLLM_KV_CACHE_LAYOUT": name}


DRAFT_MODEL = {"method": "draft_model", "model": str(MODELS / "similar"), "num_speculative_tokens": 3}
RECURRENT = {"model": "recurrent", "blocks": 26, "plants": stand_ins("convolutions")}
# By name: the release, the options, what must have occurred, and the pools.
SET_UPS = {
    "as on a GPU": (
        NEW,
        {
            "plants": stand_ins("padding", "warm_up", "dummy_runs", "late_device"),
            "kv_cache_dtype": "fp8",
            "env": layout("BLHNC"),
        },
        {"padding", "warm-up", "dummy run", "ahead"},
        "kv",
    ),
    "tensor parallel": (NEW, {"tensor_parallel_size": 2, "env": layout("LBHNC")}, {"ahead"}, "kv-tp0 kv-tp1"),
    "pipeline parallel": (NEW, {"pipeline_parallel_size": 2, "in_process": False}, {"ahead"}, "kv-pp0 kv-pp1"),
    "draft model": (NEW, {"speculative_config": DRAFT_MODEL}, DRAFTS | {"ahead"}, "kv"),
    "window": (NEW, {"model": "window", "blocks": 26, "env": layout("BLNHC")}, set(), "kv kv-window"),
    "window, heads outside blocks": (
        NEW,
        {"model": "window", "blocks": 26, "env": layout("LHBNC")},
        set(),
        "kv kv-window",
    ),
    "recurrent": (NEW, RECURRENT | {"prefix_match_unit": 8}, {"checkpoint", "copy"}, "kv kv-state"),
    "latent": (NEW, {"model": "latent", "plants": stand_ins("latent_attention")}, set(), "kv"),
    "older release": (
        OLD,
        {"plants": stand_ins("small_kernel_pages"), "block_size": 32, "blocks": 8, "in_process": False},
        {"ahead"},
        "kv",
    ),
    "older runner, n-grams": (LEGACY, {"speculative_config": ngrams("ngram"), "env": layout("LHBNC")}, DRAFTS, "kv"),
    "older runner, pipeline": (LEGACY, {"pipeline_parallel_size": 2}, {"ahead"}, "kv-pp0 kv-pp1"),
    "older runner, recurrent": (LEGACY, RECURRENT | {"mamba_cache_mode": "align"}, set(), "kv kv-state"),
}


def check_clean(served, pools):
    capture = served.capture
    assert capture.verdict == "clean", capture
    assert capture.hazards.empty, capture
    assert sorted(capture.coverage.index) == pools.split()
    assert sorted(capture.requests.request) == sorted(served.replies)
    assert set(capture.requests.verdict) == {"clean"}
    return capture


@pytest.mark.parametrize("name", SET_UPS)
def test_mixed_traffic_is_clean(tmp_path, name):
    release, options, occurred, pools = SET_UPS[name]
    served = script(tmp_path, release, traffic.mixed(), **options)
    assert served.noted() >= ALWAYS | occurred
    capture = check_clean(served, pools)
    assert all("bytes" in witnesses for witnesses in capture.coverage.witnesses)


def test_the_real_triton_kernels_sleep_and_a_weight_update(tmp_path):
    """Asleep, the cache cannot be touched. With `--tensors all` the stored KV is what the real kernel wrote."""
    rounds = [
        [request("before", prompt(1, 20), 2)],
        {"call": "sleep"},
        {"call": "wake_up"},
        [request("after", prompt(1, 20), 2)],
    ]
    rounds += [{"call": "collective_rpc", "arguments": ["reload_weights"]}, [request("updated", prompt(1, 20), 2)]]
    plants = stand_ins("sleep_mode", "late_device")
    env = {"RIG_TRITON_ATTENTION": "1"}
    served = script(tmp_path, NEW, rounds, plants=plants, env=env, capture=["--tensors", "all"])
    assert served.noted() >= {"sleep", "wake"}
    assert [reply["cached"] for reply in served.replies.values()] == [0, 0, 16]
    capture = served.capture
    assert (capture.verdict, list(capture.hazards.kind)) == ("clean", ["kv-kept-across-weight-update"]), capture
    first = int(capture.block_table("after").slot.iloc[0])
    assert capture.kv([first]).shape == (1, 4, 2, 64)
    assert capture.kv([first]).all()


def test_an_unknown_backend_is_a_gap_in_which_leaks_are_still_found(tmp_path):
    """Like ROCm's AITER backend, it has a known one's name, and writing a token changes its neighbours' rows."""
    plants = stand_ins("unknown_backend") | {"faults.stale_row": {"reader": "reader", "writer": "writer", "pages": 1}}
    capture = script(
        tmp_path, NEW, [[request(name, prompt(name, 20))] for name in ("writer", "reader")], plants=plants
    ).capture
    assert found(capture) == [("foreign-read", "stale-pointer", "reader", "writer", [[0, 16]])]
    assert list(capture.gaps.why) == ["how the attention backend ShuffledBackend uses its block table is not known"]
    assert list(capture.requests.verdict) == ["inconclusive", "leak"]


def test_a_mode_that_is_not_modelled_serves_unrecorded_and_says_so(tmp_path):
    served = script(
        tmp_path, LEGACY, [[request("only", prompt(1, 20), 1)]], **RECURRENT, speculative_config=ngrams("ngram")
    )
    assert len(served.replies["only"]["tokens"]) == 1
    assert served.capture.verdict == "inconclusive"
    assert list(served.capture.gaps.why) == [
        "vLLM runs with recurrent state and speculative decoding, on this release or recurrent backend, "
        "which is not modelled"
    ]


@pytest.mark.parametrize("release", [OLD, NEW])
def test_fingerprints_follow_each_slot_in_every_layout_and_type(release):
    settings = environment(release)
    process = run(
        RIG / "bin/python",
        SOURCES / "cache_layouts.py",
        env=settings | {"PYTHONPATH": f"{settings['PYTHONPATH']}:{ROOT}"},
    )
    assert process.returncode == 0, process.stderr
    changed, gaps = json.loads(process.stdout.splitlines()[-1])
    assert len(changed) == 6 * 8
    assert all(slots == [37] for slots in changed.values()), changed
    assert gaps == {
        "AITER": ["how ROCM_AITER_FA with a shuffled cache lays out a page is not known"],
        "nvfp4": ["how nvfp4 lays out a page is not known"],
        "another indexer": ["how TiledIndexerCache lays out a page is not known"],
    }


def test_each_class_on_the_allow_list_is_in_a_supported_release():
    def is_defined(path, release):
        module, _, name = path.rpartition(".")
        file = RIG / "releases" / release / f"{module.replace('.', '/')}.py"
        return file.exists() and re.search(rf"^(class {name}\(|{name} = )", file.read_text(), re.MULTILINE)

    paths = [*allow_list.BACKENDS, *allow_list.SPECS, *allow_list.RUNNERS, *allow_list.INDEXER_LAYERS]
    assert [path for path in paths if not any(is_defined(path, release) for release in modes.RELEASES)] == []


@pytest.mark.parametrize(("release", "status"), [(OLD, 1), (NEW, 0)])
def test_doctor_examines_the_real_engine(release, status):
    process = cli(
        "doctor",
        "--",
        RIG / "releases" / release / "bin/vllm",
        "serve",
        "model",
        "--enable-lora",
        env=environment(release),
    )
    assert f"vllm {release}: its hook points are as expected" in process.stdout, process.stdout + process.stderr
    assert (process.returncode, "issues/30931" in process.stdout) == (status, bool(status))
