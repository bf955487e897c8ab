"""Pooled caches and drafts' states are refused where their use of the cache is not followed. No engine is needed."""

from types import SimpleNamespace

import pytest

from kvforensics.engines.vllm import allow_list, layout


def group(manager, backend):
    path = next((path for path, name in allow_list.BACKENDS.items() if name == backend), f"other.{backend}")
    params = SimpleNamespace(num_prefill_checkpoint_blocks=0)
    return layout.CacheGroup(0, manager, 16, params, {}, [], {"layer": layout.BackendId(path, backend)})


@pytest.mark.parametrize(
    ("manager", "backend", "is_modelled"),
    [
        ("MambaManager", "GDN_ATTN", True),
        ("MambaManager", "KIMI_K3_KDA", False),
        ("MambaSpec", "GDN_ATTN", False),
        ("CircularBufferManager", "KPOOL_TAIL", True),
        ("CircularBufferManager", "CompressorBackend", False),
    ],
)
def test_states_and_rings_count_by_their_backend(manager, backend, is_modelled):
    assert (group(manager, backend).unmodelled_mode(speculative=True) is None) == is_modelled


@pytest.mark.parametrize(
    ("stages", "drafts", "connector", "expected"),
    [
        (1, object(), None, []),
        (2, None, None, []),
        (2, object(), None, ["recurrent state, speculative decoding and pipeline parallelism"]),
        (1, None, object(), ["an indexer that pools tokens and a KV connector"]),
    ],
)
def test_combinations(stages, drafts, connector, expected):
    parallel = SimpleNamespace(pipeline_parallel_size=stages)
    config = SimpleNamespace(parallel_config=parallel, speculative_config=drafts, kv_transfer_config=connector)
    groups = [group("MambaManager", "GDN_ATTN"), group("CircularBufferManager", "KPOOL_TAIL")]
    assert layout.unmodelled_combinations(groups, config) == expected
