"""The check of a new release, with the real adapters' declarations, on made-up sources and on the rigs' own."""

import sys
import zipfile

import pytest

from kvforensics.engines.releases.__main__ import main
from tests.support import ROOT, run

BLOCK_POOL = """
raise RuntimeError("this is never to run")
from .base import Base
class BlockPool(Base):
    def __init__(self): self.free_block_queue = self.unread = None
    def free_blocks(self, ordered_blocks): ...
    def get_new_blocks(self, num_blocks): ...
"""
BACKEND = "from vllm.base import AttentionBackend\nclass {}(AttentionBackend): ...\n"
VLLM = {
    "vllm/v1/core/block_pool.py": BLOCK_POOL,
    "vllm/v1/core/base.py": "class Base:\n    def touch(self, blocks): ...\n",
    "vllm/base.py": "class AttentionBackend: ...\n",
    "vllm/v1/attention/backends/flash_attn.py": BACKEND.format("FlashAttentionBackend"),
    "vllm/v1/attention/backends/flashinfer.py": BACKEND.format("FlashInferBackend"),
    "vllm/v1/attention/backends/triton_attn.py": BACKEND.format("TritonAttentionBackend"),
}


def wheel(path, files):
    with zipfile.ZipFile(path, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return path


def check(tested, new):
    """The exit status, and the lines under the first words of each heading."""
    process = run(sys.executable, "-m", "kvforensics.engines.releases", tested, new)
    assert not process.stderr
    sections = [section.splitlines() for section in process.stdout.split("\n\n")[1:-1]]
    return process.returncode, {" ".join(title.split()[:4]): [*map(str.split, lines)] for title, *lines in sections}


@pytest.mark.slow
def test_each_kind_of_change_is_named_and_harmless_ones_are_not(tmp_path):
    pool = BLOCK_POOL.replace("free_block_queue = self.unread", "queue").replace("get_new_blocks", "allocate")
    new = VLLM | {
        "vllm/v1/core/block_pool.py": pool.replace("ordered_blocks", "ordered_blocks, added=None"),
        "vllm/v1/core/base.py": "class Base:\n    def touch(self, hits): ...\n",
        "vllm/v1/attention/backends/triton_attn.py": "",
        "vllm/moved.py": BACKEND.format("TritonAttentionBackend") + BACKEND.format("Novel") + "class Other: ...\n",
    }
    status, sections = check(wheel(tmp_path / "tested.whl", VLLM), wheel(tmp_path / "new.whl", new))
    del sections["Hook points that neither"]
    pool_class = "vllm.v1.core.block_pool.BlockPool"
    assert status == 1
    assert {title: [words[0] for words in lines] for title, lines in sections.items()} == {
        "Hook points that have": [f"{pool_class}.get_new_blocks", f"{pool_class}.touch"],
        "Modules, classes and functions": ["vllm.v1.attention.backends.triton_attn.TritonAttentionBackend"],
        "Attributes that are gone,": [f"{pool_class}.free_block_queue", f"{pool_class}.get_new_blocks"],
        "New classes, of a": ["vllm.moved.Novel"],
    }


@pytest.mark.slow
def test_a_function_of_sglang_that_takes_other_parameters(tmp_path):
    file = "sglang/srt/mem_cache/allocation.py"
    tested = wheel(tmp_path / "tested.whl", {file: "def alloc_for_spec_decode(cache, req_to_token_pool, reqs): ..."})
    status, sections = check(tested, wheel(tmp_path / "new.whl", {file: "def alloc_for_spec_decode(cache, reqs): ..."}))
    assert status == 1
    assert [words[:3] for words in sections["Hook points that have"]] == [
        ["sglang.srt.mem_cache.allocation.alloc_for_spec_decode", "takes", "(reqs),"]
    ]


def test_a_folder_without_an_engine_is_bad_input(tmp_path, capsys):
    assert main([str(tmp_path), str(tmp_path)]) == 2
    assert "has no package vllm or sglang; give a wheel" in capsys.readouterr().err


@pytest.mark.engine
@pytest.mark.parametrize(
    ("release", "only_in_older_releases"),
    [
        pytest.param("vllm/releases/0.36.0", {"worker.gpu_model_runner:GPUModelRunner"}, marks=pytest.mark.vllm),
        pytest.param("sglang/releases/1.0.1", set(), marks=pytest.mark.sglang),
    ],
)
def test_the_source_shows_each_hook_point_that_the_running_engine_has(release, only_in_older_releases):
    status, sections = check(ROOT / ".rigs" / release, ROOT / ".rigs" / release)
    assert status == 0
    assert {words[0] for words in sections.pop("Hook points that neither", [])} == only_in_older_releases
    assert sections == {}
