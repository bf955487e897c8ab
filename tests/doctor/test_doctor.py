import sys
import venv

import pytest

from kvforensics.cli.main import main
from tests.engines.sglang.servers import RIG, environment
from tests.support import cli

CPU = "--model-path m --device cpu --attention-backend torch_native"
LOG = """\
[2026-08-27 10:00:00] server_args={'model_path': 'm', 'context_length': None, 'disaggregation_mode': 'prefill', \
'speculative_algorithm': 'DFLASH', 'enable_hierarchical_cache': False, 'pp_size': 1, 'api_key': 'secret'}
[2026-08-27 10:02:00 TP0] max_total_num_tokens=681280, chunked_prefill_size=2048, context_len=1048576
"""


def doctor(capsys, *arguments):
    return main(["doctor", *map(str, arguments)]), capsys.readouterr().out


@pytest.mark.parametrize(
    ("version", "flags", "leaks", "status"),
    [
        ("0.5.19", "", 3, 1),
        ("v0.5.20.post1", f"{CPU} --disaggregation-mode=decode", 3, 1),
        ("0.5.19", CPU, 1, 1),
        ("0.5.19", f"{CPU} --disable-radix-cache", 0, 0),
        ("0.5.21", f"{CPU} --disaggregation-mode prefill", 1, 1),
        ("0.5.22", f"{CPU} --disaggregation-mode prefill", 0, 0),
        ("1.0.1", "--model-path m --attention-backend dsa --speculative-algorithm eagle --enable-dp-attention", 0, 0),
        ("1.0.1", "--model-path m --decode-attention-backend aiter", 0, 3),
        ("1.0.1", f"{CPU} --enable-two-batch-overlap", 0, 3),
        ("0.5.22", f"{CPU} --enable-hierarchical-cache --disaggregation-mode decode", 0, 3),
        ("1.0.1", f"{CPU} --pipeline-parallel-size 2", 0, 0),
        ("0.5.22", f"{CPU} --pipeline-parallel-size 2", 0, 3),
        ("1.0.1", f"{CPU} --tp-size 8 --enable-prefill-cp", 0, 0),
        ("0.5.22", f"{CPU} --tp-size 8 --enable-prefill-cp", 0, 3),
        ("0.5.22", f"{CPU} --tp-size 1 --enable-prefill-cp", 0, 0),
        ("0.5.19", f"{CPU} --tp 8 --enable-nsa-prefill-context-parallel --disable-radix-cache", 0, 3),
        ("1.0.1", f"{CPU} --decode-context-parallel-size 2", 0, 3),
        ("1.0.1", f"{CPU} --cuda-graph-backend-prefill full", 0, 3),
        ("1.0.1", f"{CPU} --cuda-graph-backend-prefill breakable", 0, 0),
        ("1.0.1", f"{CPU} --enable-multi-layer-eagle", 0, 3),
        ("0.5.9", CPU, 0, 3),
    ],
)
def test_by_version_and_flags(capsys, version, flags, leaks, status):
    exited, said = doctor(capsys, "--sglang", version, f"--flags={flags}")
    assert (said.count("https://github.com/sgl-project/sglang/"), exited) == (leaks, status)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("log", [LOG, LOG.replace("{'", "ServerArgs(").replace("': ", "=").replace(", '", ", ")])
def test_by_a_start_up_log(capsys, tmp_path, log, encoding):
    (tmp_path / "log").write_text(log, encoding=encoding)
    exited, said = doctor(capsys, "--log", tmp_path / "log")
    assert exited == 3
    assert "the pool holds 681,280 tokens, and a request may have 1,048,576" in said
    assert said.count("so nothing would be recorded") == said.count("speculative algorithm (DFLASH)") == 1
    assert "add --sglang VERSION" in said
    assert "secret" not in said


@pytest.mark.parametrize(
    "noise", [b"\0" * 5000, b"\x81\xff\n", "\N{FULL BLOCK}".encode()[:2]], ids=["nul", "stray", "cut"]
)
def test_a_log_with_bytes_that_are_no_text(capsys, tmp_path, noise):
    (tmp_path / "log").write_bytes(noise + b"\n" + LOG.encode() + noise)
    assert "the pool holds 681,280 tokens" in doctor(capsys, "--log", tmp_path / "log")[1]


@pytest.mark.parametrize(
    ("logged", "status"),
    [
        ("'speculative_algorithm': 'FROZEN_KV_MTP', 'attn_cp_size': 1, 'speculative_eagle_topk': 2", 3),
        ("'speculative_algorithm': 'EAGLE', 'attn_cp_size': 2, 'cp_kv_layout': 'own'", 3),
        ("'speculative_algorithm': 'EAGLE', 'attn_cp_size': 1", 0),
        ("'speculative_algorithm': 'EAGLE', 'attn_cp_size': 1, 'prefill': {'backend': 'full'}", 3),
    ],
)
def test_a_log_says_what_flags_resolved_to(capsys, tmp_path, logged, status):
    flags = f"--flags={CPU} --tp-size 2 --enable-prefill-cp --speculative-algorithm NEXTN"
    flags += " --speculative-draft-model-path d"
    assert "add --draft-config" in doctor(capsys, "--sglang", "1.0.1", flags)[1]
    (tmp_path / "log").write_text(f"server_args={{'decode': {{'backend': 'full'}}, {logged}}}")
    exited, said = doctor(capsys, "--sglang", "1.0.1", flags, "--log", tmp_path / "log")
    assert (exited, "--draft-config" in said) == (status, False)


def test_sizes_with_units(capsys):
    assert (
        "1,000 tokens, and a request may have 1,024"
        in doctor(capsys, "--flags=--max-total-tokens 1k --context-length 1Ki")[1]
    )


@pytest.mark.parametrize("arguments", ["", "--sglang latest", "--log nowhere", f"--log {sys.executable}", "-- true"])
def test_bad_input(capsys, arguments):
    assert doctor(capsys, *arguments.split()) == (2, "")


def test_a_python_with_no_engine(capsys, tmp_path):
    venv.create(tmp_path)
    exited, said = doctor(capsys, "--", tmp_path / "bin/python")
    assert (exited, "has no supported engine" in said) == (3, True)


@pytest.mark.engine
def test_transformers(capsys):
    exited, said = doctor(capsys, "--", sys.executable)
    assert (exited, said.splitlines()[0]) == (0, "transformers 5.27.1: its hook points are as expected")


@pytest.mark.sglang
@pytest.mark.engine
@pytest.mark.parametrize(("release", "status"), [("0.5.19", 1), ("0.5.22", 0), ("1.0.1", 0)])
def test_sglang(release, status):
    launch = f"-m sglang.launch_server {CPU} --disaggregation-mode prefill".split()
    process = cli("doctor", "--", RIG / "bin/python", *launch, env=environment(release))
    assert process.stdout.splitlines()[0] == f"sglang {release}: its hook points are as expected"
    assert process.returncode == status
