"""Which cache groups are modelled, given classes named as vLLM's are. No engine is needed."""

from types import SimpleNamespace

import pytest
import torch

from kvforensics.engines.vllm import layout


def named(path, **members):
    module, _, name = path.rpartition(".")
    return type(name, (), {"__module__": module, **members})


def state_group(
    backend="vllm.v1.attention.backends.gdn_attn.GDNAttentionBackend",
    builder="vllm.v1.attention.backends.gdn_attn.GDNAttentionMetadataBuilder",
    spec="vllm.v1.kv_cache_interface.MambaSpec",
    manager="vllm.v1.core.single_type_kv_cache_manager.MambaManager",
):
    layer = torch.nn.Identity()
    group = SimpleNamespace(
        layer_names=["layer"],
        kv_cache_specs={"layer": named(spec)()},
        manager_cls=named(manager),
        manager_config=SimpleNamespace(params=SimpleNamespace(num_prefill_checkpoint_blocks=1)),
        block_size=16,
    )
    backend = named(backend, get_name=lambda: "GDN_ATTN", get_builder_cls=lambda: named(builder))
    runner = SimpleNamespace(
        get_model=lambda: layer,
        compilation_config=SimpleNamespace(static_forward_context={"layer": layer}),
        kv_cache_config=SimpleNamespace(kv_cache_groups=[group]),
        attn_groups=[[SimpleNamespace(backend=backend, layer_names=["layer"])]],
    )
    return layout.cache_groups(runner)[0]


@pytest.mark.parametrize(
    ("change", "mode"),
    [
        ({}, None),
        ({"backend": "plugin.GDNAttentionBackend"}, "the recurrent backend GDNAttentionBackend"),
        ({"builder": "plugin.Builder"}, "the recurrent backend Builder"),
        ({"spec": "plugin.MambaSpec"}, "a cache group of the kind MambaSpec"),
        ({"manager": "plugin.MambaManager"}, "a cache group of the kind plugin.MambaManager"),
    ],
)
def test_a_class_counts_by_its_module_and_name(change, mode):
    assert state_group(**change).unmodelled_mode(speculative=False) == mode
