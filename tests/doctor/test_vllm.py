import shlex
import subprocess
import sys
import venv

import pytest

from kvforensics.cli.main import main

LORA = ["30931", "44701"]
NIXL = """--kv-transfer-config '{"kv_connector": "NixlConnector", "kv_role": "%s"}'"""
OLD_LOG = """\
(APIServer pid=7) INFO 08-27 10:00:00 [api_utils.py:344]  ▄▄ ▄█ █     █     █ ▀▄▀ █\x1b[0m  version \x1b[1m0.29.0\x1b[0m
(APIServer pid=7) INFO 08-27 10:00:00 [api_utils.py:286] non-default args: {'model_tag': '/m', 'api_key': ['secret'], \
'enable_lora': True, 'attention_config': AttentionConfig(backend=None, hisparse_config=None), \
'kv_transfer_config': KVTransferConfig(kv_connector='MultiConnector', kv_role='kv_both', \
kv_connector_extra_config={'connectors': [{'kv_connector': 'NixlConnector'}]})}
(APIServer pid=7) INFO 08-27 10:00:01 [model.py:684] Resolved architecture: Qwen3NextForCausalLM
(APIServer pid=7) INFO 08-27 10:00:01 [model.py:2021] Using max model len 262144
(Worker pid=9) INFO 08-27 10:00:09 [cuda.py:492] Using TURBOQUANT attention backend out of potential backends: ['B12X'].
(EngineCore pid=8) INFO 08-27 10:01:00 [kv_cache_utils.py:2032] GPU KV cache size: 100,000 tokens, \
Maximum concurrency for 131,072 tokens per request: 0.76x
"""
NEW_LOG = """\
(APIServer pid=7) INFO 12-01 10:00:00 [startup.py:96] non-default args: {'model_tag': '/m', 'max_model_len': -1}
(APIServer pid=7) INFO 12-01 10:00:01 [model.py:788] Resolved architecture: Qwen3NextForCausalLM
(EngineCore pid=8) INFO 12-01 10:00:05 [core.py:156] Initializing a V1 LLM engine (v0.35.0) with config: model='/m', \
speculative_config=None, decode_context_parallel_size=1, kv_cache_dtype=auto, enable_prefix_caching=True
(Worker pid=9) INFO 12-01 10:00:09 [utils.py:415]   layer     | count | backend                   | modules
(Worker pid=9) INFO 12-01 10:00:09 [utils.py:415]   attention |    36 | GDN_ATTN                  | layers.[0-46]
(Worker pid=9) INFO 12-01 10:00:09 [utils.py:415]   attention |    12 | FLASH_ATTN [kv_cache=fp8] | layers.[3-47]
(Worker pid=9) INFO 12-01 10:00:09 [utils.py:415]   linear    |    14 | unquantized [w=bfloat16]  | lm_head
(EngineCore pid=8) INFO 12-01 10:01:00 [kv_cache_utils.py:1218] GPU KV cache size: 900,000 tokens, \
Maximum concurrency for 262,144 tokens per request: 3.43x
"""


def doctor(capsys, *arguments):
    return main(["doctor", *map(str, arguments)]), capsys.readouterr().out


def section(said, heading):
    return said.partition(f"\n{heading}\n")[2].partition("\n\n")[0]


def threads(said, heading="Published leaks that apply"):
    return [line.rpartition("/")[2] for line in section(said, heading).splitlines() if "https://" in line]


@pytest.fixture
def log(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "log").write_text(text, encoding=encoding)
        return tmp_path / "log"

    return write


@pytest.mark.parametrize(
    ("version", "flags", "leaks", "status"),
    [
        ("0.29.0", "", [*LORA, "51562"], 1),
        ("0.29.0", "-tp 2", [*LORA, "51562"], 1),
        ("0.29.0", "vllm serve m --config rest.yaml", [*LORA, "51562"], 1),
        ("0.29.0", "app.py --port 1", [*LORA, "51562"], 1),
        ("0.29.0", "m -tp 2", [], 0),
        ("0.29.0", "vllm serve -tp 2 m", [], 0),
        ("0.29.0", "--model=m --enable_lora", LORA, 1),
        ("0.29.0", "vllm serve m \\\n  --enable-lora \\\n--port 1", LORA, 1),
        ("0.29.0", "m --enable-lora --no-enable-lora", [], 0),
        ("0.29.0", "m --enable-lora --no-enable-prefix-caching", [], 0),
        ("0.29.0", "m --enable-lora --no-enable-prefix-caching --kv-offloading-size 4", LORA, 1),
        ("v0.30.0+cu130", "m --enable-lora", LORA, 1),
        ("0.31.0", "", [], 0),
        ("0.35.0", "", [], 0),
        ("0.11.0", "m --enable-lora", [], 3),
        ("0.23.0", "m " + NIXL % "kv_consumer", ["45357"], 1),
        ("0.23.0", "m " + NIXL % "kv_producer", [], 3),
        ("0.24.0", "m " + NIXL % "kv_consumer", [], 3),
    ],
)
def test_published_leaks(capsys, version, flags, leaks, status):
    exited, said = doctor(capsys, "--vllm", version, f"--flags={flags}")
    assert (threads(said), exited) == (leaks, status)


def test_a_leak_that_hangs_on_the_model_is_left_open_until_a_log_names_it(capsys, log):
    assert threads(doctor(capsys, "--vllm", "0.29.0", "--flags=m")[1], "Not examined") == ["51562"]
    assert "51562" not in doctor(capsys, "--log", log(OLD_LOG.replace("Qwen3Next", "Llama")))[1]


def test_reloading_an_adapter_is_a_hazard_on_the_latest_release_too(capsys):
    for flags, hazard in (("model --enable-lora", True), ("model", False)):
        status, said = doctor(capsys, "--vllm", "0.35.0", f"--flags={flags}")
        assert (status, "issues/42125" in said) == (0, hazard)


def test_a_release_that_is_not_tested(capsys):
    assert "only 0.29.0, 0.35.0 and 0.36.0 are tested" in doctor(capsys, "--vllm", "0.33.0")[1]
    assert "are tested" not in doctor(capsys, "--vllm", "0.35.0+cu130")[1]


@pytest.mark.parametrize(
    ("flags", "unobserved"),
    [
        ("-dcp 2 --kv-offloading-size 4", "context parallelism"),
        ("-pcp=2 -dcp=2", "context parallelism"),
        ("--decode_context_parallel 2 --kv-offloading-size 4", "context parallelism"),
        ("--use-replayssm", "written lazily"),
        ("--enable-elastic-ep", "elastic expert parallelism"),
        ("--mamba-cache-mode all", "for every block"),
        ("""-ac '{"hisparse_config": {}}'""", "from host memory"),
        ("--attention-config.hisparse_config.size 4k", "from host memory"),
        ("--kv-transfer-config.kv_connector HiSparseConnector", "from host memory"),
        ("--kv_transfer_config.kv_connector=DecodeBenchConnector", "makes up KV"),
        ("--attention-backend rocm_rdna_attn", "(ROCM_RDNA_ATTN)"),
        ("-ac.backend=B12X", "(B12X)"),
        ("""-ac.backend_per_kind '{"sliding_window": "B12X"}'""", "(B12X)"),
        ("""-sc '{"method": "eagle", "attention_backend": "B12X"}'""", "(B12X)"),
        ("--kv-cache-dtype nvfp4", "(nvfp4)"),
        ("--kv-cache-dtype nvfp4_ds_mla", "(nvfp4_ds_mla)"),
        ("--kv-cache-dtype fp8_per_token_head --attention-backend flash_attn", "(fp8_per_token_head)"),
    ],
)
def test_what_would_go_unobserved(capsys, flags, unobserved):
    exited, said = doctor(capsys, "--vllm", "0.35.0", f"--flags=m {flags}")
    assert exited == 3
    assert unobserved in section(said, "Would go unobserved")


@pytest.mark.parametrize(
    "flags",
    [
        "-tp 8 -pp 2 -dcp 1 -O3 -cc.mode=none --max-model-len -1 --kv-sharing-fast-prefill",
        "--no-use-replayssm --no_enable_elastic_ep --mamba-cache-mode align --kv-cache-dtype fp8",
        """-ac '{"hisparse_config": null, "backend": "auto"}' --attention-backend flashinfer""",
        NIXL % "kv_both",
        "--kv-transfer-config.kv_connector NixlPullConnector",
        "--kv-offloading-size 4",
        "--kv-offloading-size 4 --kv-offloading-backend lmcache",
    ],
)
def test_what_is_observed(capsys, flags):
    assert doctor(capsys, "--vllm", "0.35.0", f"--flags=m {flags}")[0] == 0


@pytest.mark.parametrize(("size", "tokens"), [("32k", "32,000"), ("32K", "32,768"), ("1.5m", "1,500,000")])
def test_sizes_with_units(capsys, log, size, tokens):
    said = doctor(capsys, f"--flags=--max-model-len {size}", "--log", log("GPU KV cache size: 1,024 tokens"))[1]
    assert section(said, "Hazards") == f"  - the pool holds 1,024 tokens, and a request may have {tokens}"


@pytest.mark.parametrize(("encoding", "space"), [("utf-8", " "), ("utf-16", " "), ("utf-8", "\N{NO-BREAK SPACE}")])
def test_a_log_of_0_29(capsys, log, encoding, space):
    exited, said = doctor(capsys, "--log", log(OLD_LOG.replace(" ", space), encoding))
    assert (exited, said.splitlines()[0], threads(said)) == (1, "vllm 0.29.0", [*LORA, "51562"])
    assert section(said, "Hazards").endswith("  - the pool holds 100,000 tokens, and a request may have 131,072")
    causes = [line.partition(",")[0] for line in section(said, "Would go unobserved").splitlines()]
    assert causes == ["  - with another attention backend (TURBOQUANT)"]
    assert "secret" not in said


@pytest.mark.parametrize("earlier_run", ["", OLD_LOG])
def test_a_log_of_0_35(capsys, log, earlier_run):
    exited, said = doctor(capsys, "--log", log(earlier_run + NEW_LOG))
    assert (exited, said.splitlines()[0]) == (0, "vllm 0.35.0")
    assert section(said, "Not examined").splitlines() == [
        "  - the model's cache: add --model-config FILE, or --download to fetch its config.json"
    ]


@pytest.mark.parametrize(
    ("old", "new", "unobserved"),
    [
        ("FLASH_ATTN", "ROCM_RDNA_ATTN", "(ROCM_RDNA_ATTN)"),
        (
            "[model.py:788]",
            "[rocm.py:713] Using ROCM_OCTAVE backend out of potential backends: ['ROCM_ATTN'].\n",
            "(ROCM_OCTAVE",
        ),
        ("parallel_size=1", "parallel_size=2, kv_offloading_size=4", "context parallelism"),
        ("-1}", "-1, 'attention_config': AttentionConfig(hisparse_config=HiSparseConfig())}", "from host memory"),
    ],
)
def test_what_a_log_shows_unobserved(capsys, log, old, new, unobserved):
    assert unobserved in section(doctor(capsys, "--log", log(NEW_LOG.replace(old, new)))[1], "Would go unobserved")


def test_a_log_without_the_arguments_rules_no_leak_out(capsys, log):
    said = doctor(capsys, "--vllm", "0.29.0", "--log", log(NEW_LOG.split("\n", 2)[2]))[1]
    assert threads(said) == [*LORA, "51562"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--vllm latest", "write it like 0.29.0"),
        ("--vllm 0.35.0 --flags='--max-model-len 1.5K'", "not a size"),
        ("--vllm 0.35.0 --flags='-dcp --enable-lora'", "-dcp has no value"),
        ("--vllm 0.35.0 --flags='--kv-transfer-config {kv_connector:x}'", "not a JSON object"),
        ("--sglang 0.5.19 --log LOG", "--sglang is for sglang and the log is for vllm"),
        ("--vllm 0.35.0 -- python -m sglang.launch_server", "the command is for sglang"),
        ("-- /nowhere/vllm serve m", "cannot run /nowhere/vllm"),
    ],
)
def test_bad_input(capsys, log, arguments, cause):
    status = main(["doctor", *(str(log(NEW_LOG)) if word == "LOG" else word for word in shlex.split(arguments))])
    said = capsys.readouterr()
    assert (status, said.out) == (2, "")
    assert cause in said.err


@pytest.fixture
def python(tmp_path):
    venv.create(tmp_path / "a venv", symlinks=True)
    (tmp_path / "venv").symlink_to("a venv")
    return tmp_path / "venv/bin/python"


def install(python, *packages):
    """Packages of an engine's name and version, with no engine in them."""
    site = python.parent.parent / f"lib/python3.{sys.version_info.minor}/site-packages"
    for name in packages:
        (site / name).mkdir()
        (site / name / "__init__.py").touch()
        (site / f"{name}-0.29.0.dist-info").mkdir()
        (site / f"{name}-0.29.0.dist-info/METADATA").write_text(f"Name: {name}\nVersion: 0.29.0\n")


def script(python, head):
    path = python.with_name("vllm")
    path.write_text(f"{head}\nopen({str(python.with_name('started'))!r}, 'w')\n")
    path.chmod(0o755)
    return path


@pytest.mark.slow
@pytest.mark.parametrize(
    "head",
    [
        "#!{python}",
        "#!/usr/bin/env python",
        "#!/bin/sh\n'''exec' \"{spaced}\" \"$0\" \"$@\"\n' '''",
        """#!/bin/sh\n'''exec' "$(dirname -- "$(realpath -- "$0")")"/'python' "$0" "$@"\n' '''""",
    ],
)
def test_a_console_script_is_read_and_not_run(capsys, monkeypatch, python, head):
    install(python, "sglang", "vllm", "transformers")
    path = script(python, head.format(python=python, spaced=python.parent.resolve() / "python"))
    monkeypatch.setenv("PATH", str(python.parent))
    exited, said = doctor(capsys, "--", "vllm", "serve", "m", "--enable-lora")
    assert (exited, said.splitlines()[0], threads(said)) == (1, "vllm 0.29.0: it cannot be recorded", LORA)
    assert "No module named 'vllm.v1'" in said
    assert not python.with_name("started").exists()
    subprocess.run([path], check=True, env={"PATH": f"{python.parent}:/usr/bin:/bin"})
    assert python.with_name("started").exists()


def test_a_script_that_names_no_python_is_refused(capsys, python):
    path = script(python, f"#!/bin/sh\n: > {python.with_name('started')}; exit")
    assert main(["doctor", "--", str(path), "serve", "m"]) == 2
    assert "names no Python" in capsys.readouterr().err
    assert not python.with_name("started").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("packages", "arguments", "answer"),
    [
        ("transformers vllm", "", "vllm 0.29.0:"),
        ("transformers vllm", "-m transformers.cli.transformers serve", "transformers 0.29.0:"),
        ("sglang vllm", "", "sglang 0.29.0:"),
        ("sglang vllm", "-m vllm.entrypoints.cli.main serve m", "vllm 0.29.0:"),
        ("transformers", "-m vllm.entrypoints.cli.main serve m", "has transformers, but no vllm"),
    ],
)
def test_which_engine_a_python_is_examined_for(capsys, python, packages, arguments, answer):
    install(python, *packages.split())
    assert answer in doctor(capsys, "--", python, *arguments.split())[1].splitlines()[0]


def test_a_folder_named_vllm_is_no_engine(capsys, monkeypatch, python, tmp_path):
    install(python, "transformers")
    (tmp_path / "vllm").mkdir()
    monkeypatch.chdir(tmp_path)
    assert doctor(capsys, "--", python)[1].startswith("transformers 0.29.0:")
