"""Write one token into vLLM's own views of a cache, and print the slots whose fingerprints changed."""

import json
import types

import torch
from vllm.v1 import kv_cache_interface as caches
from vllm.v1.attention.ops.triton_reshape_and_cache_flash import triton_reshape_and_cache_flash
from vllm.v1.kv_cache_layout import KVCacheLayout

from kvforensics.engines.vllm import layout
from kvforensics.probe.hashing import Hasher

BLOCKS, BLOCK, LAYERS, HEADS, WIDTH, SLOT = 4, 16, ["first", "second"], 2, 32, 37
torch.cuda.get_device_capability = lambda device: (9, 0)


def views_of(spec, order):
    strides, size = caches.compute_layout_strides(spec, BLOCKS, 2, order), BLOCKS * 2 * spec.page_size_bytes
    tensor = caches.KVCacheTensor(size, LAYERS, layer_stride=strides[0], block_stride=strides[1])
    return caches.create_kv_cache_views(torch.zeros(size, dtype=torch.int8), spec, BLOCKS, order, tensor)


def changed_slots(spec, name, views, backends):
    layers = {
        each: types.SimpleNamespace(kv_cache=view, kv_cache_dtype=name)
        for each, view in zip(LAYERS, views, strict=True)
    }
    group = layout.Group(0, "FullAttentionSpec", BLOCK, spec, layers, [spec], dict(zip(LAYERS, backends, strict=True)))
    hasher = Hasher(layout.pool("kv", group, BLOCKS, BLOCK, 0).kv, "seed")
    return hasher.fingerprints(torch.arange(BLOCKS * BLOCK))[0].nonzero().flatten().tolist()


def standard(order, name, dtype):
    """With vLLM's own kernel."""
    sizes = {"block_size": BLOCK, "num_kv_heads": HEADS, "head_size": WIDTH}
    spec = caches.AttentionSpec(**sizes, dtype=dtype, kv_quant_mode=caches.get_kv_quant_mode(name))
    views, token, one = views_of(spec, order), torch.ones(1, HEADS, WIDTH, dtype=dtype), torch.ones(1)
    keys, values = views[1].transpose(1, 2).split(WIDTH, -1)
    triton_reshape_and_cache_flash(token, token, keys, values, torch.tensor([SLOT]), "auto", one, one)
    return changed_slots(spec, name, views, ["TRITON_ATTN"] * 2)


def sparse(order, name="fp8_ds_mla"):
    """The second layer is an indexer, whose scales for this token lie in other tokens' rows."""
    sizes = {"block_size": BLOCK, "num_kv_heads": 1, "head_size": 576, "cache_dtype_str": name}
    spec = caches.MLAAttentionSpec(**sizes, dtype=torch.uint8, kv_quant_mode=caches.get_kv_quant_mode(name))
    latents, indexer = (view.squeeze(1) for view in views_of(spec, order))
    latents[divmod(SLOT, BLOCK)], indexer[SLOT // BLOCK] = 1, 1
    return changed_slots(spec, name, [latents, indexer], ["FLASHMLA_SPARSE", "DEEPSEEK_V32_INDEXER"])


changed = {f"{order.name} sparse": sparse(order) for order in KVCacheLayout}
for kind in (("auto", torch.float32), ("auto", torch.float16), ("fp8", torch.uint8)):
    changed |= {f"{order.name} {kind}": standard(order, *kind) for order in KVCacheLayout}
print(json.dumps(changed))
