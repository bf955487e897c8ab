"""Write one token with vLLM's own kernel into its own views, and print the slots whose fingerprints changed."""

import json
import math
import types

import torch
from vllm.v1 import kv_cache_interface as caches
from vllm.v1.attention.ops.triton_reshape_and_cache_flash import triton_reshape_and_cache_flash
from vllm.v1.kv_cache_layout import KVCacheLayout

from kvforensics.engines.vllm import layout
from kvforensics.probe.hashing import Hasher

BLOCKS, BLOCK, LAYERS, HEADS, WIDTH, SLOT = 4, 16, ["first", "second"], 2, 32, 37
torch.cuda.get_device_capability = lambda device: (9, 0)


def changed_slots(order, name, dtype):
    spec = getattr(caches, "FullAttentionSpec", caches.AttentionSpec)
    spec = spec(
        block_size=BLOCK, num_kv_heads=HEADS, head_size=WIDTH, dtype=dtype, kv_quant_mode=caches.get_kv_quant_mode(name)
    )
    strides = caches.compute_layout_strides(spec, BLOCKS, len(LAYERS), order)
    size = math.prod((BLOCKS, len(LAYERS), spec.page_size_bytes))
    tensor = caches.KVCacheTensor(size, LAYERS, layer_stride=strides[0], block_stride=strides[1])
    views = caches.create_kv_cache_views(torch.zeros(size, dtype=torch.int8), spec, BLOCKS, order, tensor)
    layers = {each: types.SimpleNamespace(kv_cache=view) for each, view in zip(LAYERS, views, strict=True)}
    group = layout.Group(0, "FullAttentionSpec", BLOCK, spec, layers, [spec], dict.fromkeys(LAYERS, "TRITON_ATTN"))
    config = types.SimpleNamespace(
        model_config=types.SimpleNamespace(max_model_len=0), cache_config=types.SimpleNamespace(cache_dtype=name)
    )
    hasher = Hasher(layout.pool("kv", group, BLOCKS, BLOCK, config).kv, "seed")

    keys, values = views[1].transpose(1, 2).split(WIDTH, -1)
    token, one = torch.ones(1, HEADS, WIDTH, dtype=dtype), torch.ones(1)
    triton_reshape_and_cache_flash(token, token, keys, values, torch.tensor([SLOT]), "auto", one, one)
    return hasher.fingerprints(torch.arange(BLOCKS * BLOCK))[0].nonzero().flatten().tolist()


TYPES = [("auto", torch.float32), ("auto", torch.float16), ("fp8", torch.uint8)]
print(
    json.dumps(
        {f"{order.name} {dtype}": changed_slots(order, name, dtype) for order in KVCacheLayout for name, dtype in TYPES}
    )
)
