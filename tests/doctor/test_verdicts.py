"""Deployments that cannot be verified, and the ways in which a setting or a model can reach `doctor`."""

import json
import sys
from types import SimpleNamespace

import pytest

from tests.doctor.configs import CONFIGS

pytestmark = pytest.mark.slow

LMCACHE = "--kv-transfer-config.kv_connector LMCacheConnectorV1"
NOT_RECORDED = [
    ("vllm", "mamba2", "no attention layer"),
    ("vllm", "bert", "no attention layer"),
    ("vllm", """llama --hf-overrides '{"is_causal": false}'""", "no attention layer"),
    ("vllm", "whisper", "encoder-decoder"),
    ("vllm", "diffusion-gemma", "diffusion"),
    ("vllm", "llama --hf-overrides.prefix_lm true", "both directions"),
    ("vllm", "nemotron-h --use-replayssm", "written lazily"),
    ("vllm 0.29.0", "nemotron-h --mamba-cache-mode=all", "every block"),
    ("vllm", "deepseek-v3 --enable-elastic", "elastic"),
    ("vllm", "glm-5 -ac.hisparse_config.device_buffer_size 4k", "from host memory"),
    ("vllm 0.28.0", "llama", "releases before"),
    ("sglang", "--model whisper", "encoder-decoder"),
    ("sglang", "--model mllama", "encoder-decoder"),
    ("sglang", "--model diffusion-gemma", "diffusion"),
    ("sglang", "--model mimo-v2 --speculative-algorithm EAGLE", "multi-layer EAGLE"),
    ("sglang", "--model llama --speculative-algo DFLASH", "DFLASH"),
    ("sglang", "--model llama --kv-cache-dtype mxfp8", "mxfp8"),
    ("sglang", "--model gpt-oss --enable-unified-memory", "unified memory"),
    ("sglang", "--model glm-5 --enable-hisparse", "from host memory"),
    ("sglang", "--model glm-5 --enable-dsa-fp4-indexer", "packs its keys"),
    ("sglang", "--model llama --enable-page-major-kv-layout", "page by page"),
    ("sglang", "--model gpt-oss --enable-hicache --disaggregation-mode decode", "on a decode server"),
    ("sglang", "--model glm-5 --tp 8 --dcp-size 8", "another backend than"),
    ("sglang", "--model deepseek-v3 --pp-size 2 --speculative-algorithm EAGLE", "with drafts"),
    ("sglang 0.5.22", "--model gemma-4 --speculative-algo NEXTN --speculative-draft-model gemma-4-assistant", "1.0.1"),
    ("sglang", "SGLANG_ENABLE_NV_MEGA_RUNTIME_OPTIMIZATION=1 --model qwen3.5 --speculative-algo NEXTN", "CUDA graph"),
    ("vllm", "gpt-oss -tp 8 -dcp 2", "context parallelism and a window"),
    ("vllm", "lfm2 --spec-method ngram --spec-tokens 3", "recurrent backend"),
    ("vllm", "glm-5-flash --kv-offloading-size 4", "and a KV connector"),
    ("sglang", "SGLANG_OPT_USE_ONLINE_COMPRESS=1 --model deepseek-v4", "another layout"),
    ("sglang", "--model glm-5-flash --disaggregation-mode prefill", "pooled tokens and a transfer"),
    ("vllm 0.29.0", "llama-4", "before 0.35.0"),
    ("sglang", "SGLANG_USE_HND_KVCACHE=1 sglang serve llama", "head by head"),
]
NEVER_CLEAN = [
    ("vllm", "export VLLM_USE_RUST_FRONTEND=1 && vllm serve qwen3-vl", "another front end"),
    ("vllm", "# it's live\ncd /srv; export VLLM_USE_RUST_FRONTEND=1; nohup vllm serve qwen3-vl", "another front end"),
    ("vllm", """llama --kv-transfer-config '{"kv_connector": "PrefillBenchConnector"}'""", "makes up KV"),
    ("vllm", "llama --kv-cache-dtype nvfp4", "nvfp4"),
    ("vllm", "llama --attention-config.backend TURBOQUANT", "TURBOQUANT"),
    ("vllm", f"LMCACHE_REMOTE_SERDE=cachegen llama {LMCACHE}", "compresses"),
    ("vllm", f"qwen3.5 {LMCACHE}", "within a step"),
    (
        "vllm",
        """llama --kv-transfer-config '{"kv_connector": "MultiConnector", "kv_connector_extra_config": {"connectors": [
        {"kv_connector": "LMCacheConnectorV1", "kv_connector_extra_config": {"lmcache.enable_blending": true}}]}}'""",
        "blends",
    ),
    ("vllm", f"deepseek-v4 {LMCACHE}", "pooled tokens and a store"),
    ("vllm 0.35.0+rocm723", "deepseek-v4", "other hardware"),
    ("vllm 0.35.0+rocm723", "VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT=1 llama", "shuffle"),
    ("vllm 0.35.0+cpu", "llama", "CPU_ATTN"),
    ("vllm", "env VLLM_USE_RUST_FRONTEND=1 vllm serve qwen3-vl", "another front end"),
    ("vllm", "qwen3-vl --ec-transfer-config.ec_role ec_consumer", "encoder connector"),
    ("sglang", "--model llama --attention-backend flex_attention", "flex_attention"),
    ("sglang", "--model qwen3-vl --trust-mm-content-hashes", "a client's hash"),
    ("sglang", "--model llama-4 --enable-multimodal --language-only", "another server encodes"),
    ("sglang 1.0.1+rocm720", "--model llama", "aiter"),
    ("sglang", "--model deepseek-v3 --enable-two-batch-overlap", "two-batch overlap"),
    ("sglang", """--model llama --cuda-graph-config '{"prefill": {"backend": "full"}}'""", "full prefill graphs"),
    ("sglang", "--model gpt-oss --attention-backend torch_native", "window under"),
]
UNCHECKED = [
    ("vllm", "unknown", "NextYearsForCausalLM"),
    ("vllm", "minimax-m3", "sparse_attention_config"),
    ("vllm", """llama --hf-overrides '{"layer_types": ["new_attention"]}'""", "new_attention"),
    ("vllm", "gemma-4 --hf-overrides.text_config.use_bidirectional_attention all", "both directions"),
    ("vllm", "llama --enable-next-years-cache", "--enable-next-years-cache"),
    ("vllm", "llama --worker_cls my.Worker", "--worker-cls"),
    ("vllm", "llama --monokernel", "--monokernel"),
    ("vllm", "llama --spec-method extract_hidden_states", "extract_hidden_states"),
    ("vllm", "gemma-3n --kv-sharing-fast-prefill", "--kv-sharing-fast-prefill"),
    ("sglang", "--model unknown", "NextYearsForCausalLM"),
    ("sglang", """--model deepseek-v4 --json-model-override-args '{"compress_ratios": [1, 2]}'""", "compress_ratios"),
    ("sglang 1.0.1+rocm720", "--model glm-5 --attention-backend dsa", "other hardware"),
    ("sglang", "LMCACHE_REMOTE_SERDE=cachegen --model llama --enable-lmcache", "compress"),
    ("sglang", "--model mamba2", "no attention layer"),
    ("sglang", "--model llama --enable-next-years-cache", "--enable-next-years-cache"),
    ("sglang", "--model llama --kv-cache-dtype nvfp4", "nvfp4"),
    ("sglang", "--model llama --device npu", "npu"),
    ("sglang", "--model llama --radix-cache-backend mine", "--radix-cache-backend"),
    ("sglang", "SGLANG_EXTERNAL_MODEL_PACKAGE=mine --model llama", "SGLANG_EXTERNAL_MODEL_PACKAGE"),
]
MISSING = [
    ("vllm", "vllm serve llama `cat flags.txt`", "shell"),
    ("vllm", "not/here", "--model-config"),
    ("vllm", "-tp 2", "the rest of the command"),
    ("vllm", "vllm serve llama --config gone.yaml", "the file of --config"),
    ("vllm", "llama $MORE_FLAGS", "shell's variables"),
    ("vllm", "python -m dynamo.vllm --model llama --connector kvbm", "dynamo.vllm"),
    ("vllm", "app.py --model llama", "the script"),
    ("vllm 0.33.0", "llama", "are tested"),
    ("sglang 1.1.0", "--model llama", "are tested"),
    ("sglang", "--model llama --device cpu", "the engine picks"),
]


@pytest.mark.parametrize(
    ("verdict", "engine", "flags", "why"),
    [("not recorded", *case) for case in NOT_RECORDED]
    + [("never clean", *case) for case in NEVER_CLEAN]
    + [("cannot tell", *case) for case in UNCHECKED],
)
def test_what_cannot_be_verified_fails_and_says_why(ask, verdict, engine, flags, why):
    answer = ask(engine, flags)
    assert (answer.verdict, answer.status) == (verdict, 3)
    assert why in answer.said


@pytest.mark.parametrize(("engine", "flags", "why"), MISSING)
def test_input_that_is_missing_is_not_verified_and_fails_only_if_strict(ask, engine, flags, why):
    answer = ask(engine, flags)
    assert (answer.verdict, answer.status, ask(engine, flags, "--strict").status) == ("cannot tell", 0, 3)
    assert why in answer.said


@pytest.mark.parametrize(
    ("engine", "flags"),
    [
        ("vllm", "vllm serve -tp 2 llama --port=8000 -O3 -cc.mode=none --no-enable-log-requests --api-key a b"),
        ("vllm", "python -m vllm.entrypoints.openai.api_server --model llama --gpu-memory-util 0.9"),
        ("vllm", "nemotron-h -sc.method ngram -sc.num_speculative_tokens 3"),
        ("vllm", "glm-5-flash -sc.method mtp -sc.num_speculative_tokens 1"),
        ("vllm", "llama --api-key a#b 'c #d' -tp 2  # was: --enable-elastic-ep"),
        ("vllm", "nowhere --hf-config-path llama"),
        ("vllm", "llama --kv-sharing-fast-prefill --use-replayssm --no-use-replayssm"),
        ("vllm", """llama -ac '{"backend": "B12X"}' -ac '{"flash_attn_version": 3}'"""),
        ("vllm", "qwen3-vl --language-model-only --grpc"),
        ("sglang", "python3 -m sglang.launch_server --model-path=llama --tp 2 --mem-frac 0.8 --host 0.0.0.0"),
        ("sglang", "SGLANG_USE_HND_KVCACHE=0 sglang serve llama"),
        ("sglang", "--model mimo-v2"),
        ("sglang", "--model llama --enable-lmcache"),
        ("sglang", "--model gpt-oss --attention-backend torch_native --disable-hybrid-swa-memory"),
    ],
)
def test_the_spellings_of_a_deployment_that_is_verified(ask, engine, flags):
    assert ask(engine, flags, "--strict")[:2] == ("verified", 0)


@pytest.mark.parametrize(
    ("engine", "text", "override"),
    [
        ("vllm", "model: llama\nenable_elastic_ep: true", "--no-enable-elastic-ep"),
        ("vllm", "model: llama\nattention-config: {hisparse_config: {}}", "-ac.backend FLASH_ATTN"),
        ("sglang", "model-path: llama\nkv-cache-dtype: mxfp8\nenable-mis: false", "--kv-cache-dtype auto"),
    ],
)
def test_a_config_file_counts_and_the_command_line_overrides_it(ask, tmp_path, engine, text, override):
    (tmp_path / "flags.yaml").write_text(text)
    assert ask(engine, "--config flags.yaml").verdict == "not recorded"
    assert ask(engine, f"{override} --config flags.yaml").verdict == "verified"


def test_a_config_is_found_in_the_hubs_cache_by_its_revision(ask, tmp_path):
    repository = tmp_path / "huggingface/hub/models--acme--chat"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text("aaa")
    for commit, name in {"aaa": "llama", "bbb": "whisper"}.items():
        (repository / "snapshots" / commit).mkdir(parents=True)
        (repository / "snapshots" / commit / "config.json").write_text(json.dumps(CONFIGS[name]))
    assert ask("vllm", "acme/chat").verdict == "verified"
    assert ask("sglang", "--model acme/chat --revision bbb").verdict == "not recorded"
    assert ask("vllm", "acme/chat --revision ccc").verdict == "cannot tell"
    assert ask("vllm", "acme/chat", "--model-config", "whisper/config.json").verdict == "not recorded"


def test_nothing_is_downloaded_unless_asked(ask, monkeypatch):
    downloads = []

    def hf_hub_download(model, file, revision):
        downloads.append((model, file, revision))
        return "llama/config.json"

    monkeypatch.setitem(sys.modules, "huggingface_hub", SimpleNamespace(hf_hub_download=hf_hub_download))
    assert ask("vllm", "acme/chat").verdict == "cannot tell"
    assert ask("vllm", "llama", "--download").verdict == "verified"
    assert downloads == []
    assert ask("vllm", "acme/chat --revision v2", "--download").verdict == "verified"
    assert downloads == [("acme/chat", "config.json", "v2")]


def test_a_log_names_the_model_whose_config_is_read(ask, tmp_path):
    (tmp_path / "vllm.log").write_text("non-default args: {'model_tag': './whisper'}")
    assert "encoder-decoder" in ask("vllm", "", "--log", "vllm.log").said
    overrides = """'json_model_override_args': '{"is_encoder_decoder": true}'"""
    (tmp_path / "sglang.log").write_text(f"server_args={{'model_path': './llama', {overrides}}}")
    assert "encoder-decoder" in ask("sglang", "", "--log", "sglang.log").said


def test_lmcache_s_own_file_counts(ask, tmp_path):
    flags = f"LMCACHE_CONFIG_FILE=lmcache.yaml llama --enable-lora {LMCACHE}"
    assert ask("vllm", flags).verdict == "cannot tell"
    for serde, verdict in {"cachegen": "never clean", "naive": "verified"}.items():
        (tmp_path / "lmcache.yaml").write_text(f"remote_serde: {serde}")
        assert ask("vllm", flags).verdict == verdict
    assert "issues/44250" in ask("vllm", flags).said


def test_an_adapters_id_as_extra_key_is_a_hazard_with_sglangs_radix_cache(ask):
    flags = "--enable-lora", "--enable-lora --disable-radix-cache", ""
    assert ["24638" in ask("sglang", f"--model llama {each}").said for each in flags] == [True, False, False]


def test_adapters_are_a_hazard_where_sglangs_storage_key_omits_them(ask):
    flags = "--model llama --enable-lora --enable-hierarchical-cache --hicache-storage-backend file"
    assert ["26747" in ask(f"sglang {release}", flags).said for release in ("0.5.19", "1.0.1")] == [True, False]


def test_the_gpu_decides_the_default_backend(ask):
    verdicts = [ask("sglang", "--model llama-4", "--hardware", name).verdict for name in ("hopper", "blackwell")]
    assert verdicts == ["verified", "never clean"]
    assert "NVIDIA Hopper" in ask("sglang", "--model llama-4").said
    assert ask("vllm", "llama", "--hardware", "amd").verdict == "cannot tell"


def test_the_config_decides_a_leak_that_needs_a_kind_of_model(ask):
    assert [ask("vllm 0.29.0", model).status for model in ("qwen3.5", "llama")] == [1, 0]


@pytest.mark.parametrize("text", ["[1]", "{", "\0"])
def test_files_that_are_no_config_are_bad_input(ask, tmp_path, text):
    (tmp_path / "file").write_text(text)
    assert "file is not a JSON object" in ask("vllm", "llama", "--model-config", "file").said
    assert "file is not a YAML mapping" in ask("sglang", "--config file").said
    assert ask("vllm", "llama", "--model-config", "gone").status == 2


@pytest.mark.parametrize("value", [None, 3, "text", [[1]], {"a": {}}])
def test_a_config_whose_fields_have_any_type(ask, tmp_path, value):
    names = ("architectures", "text_config", "layer_types", "compress_ratios", "attn_type_list", "index_kpool")
    (tmp_path / "odd.json").write_text(json.dumps(dict.fromkeys(names, value)))
    assert ask("vllm", "llama", "--model-config", "odd.json").status == 3
