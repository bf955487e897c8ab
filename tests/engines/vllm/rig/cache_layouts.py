"""Write one token into vLLM's own views of a cache, and print the slots whose fingerprints changed."""

import inspect
import json
import types

import torch
import triton
import triton.language as tl
from vllm._aiter_ops import rocm_aiter_ops
from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache
from vllm.models.deepseek_v32.common.kernels import _fp8_quant_and_cache_write
from vllm.v1 import kv_cache_interface as caches
from vllm.v1.attention.backends.mla.flashmla_sparse import FlashMLASparseBackend
from vllm.v1.attention.backends.rocm_aiter_fa import AiterFlashAttentionBackend
from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend, TritonAttentionImpl
from vllm.v1.attention.ops import triton_reshape_and_cache_flash as writers
from vllm.v1.kv_cache_layout import KVCacheLayout

from kvforensics.engines.vllm import layout
from kvforensics.probe.device.hashing import SlotHasher
from kvforensics.probe.device.torch_ops import TorchOps

BLOCKS = 4
BLOCK = 16
LAYERS = ["first", "second"]
HEADS = 2
WIDTH = 32
SLOT = 37
torch.cuda.get_device_capability = lambda device: (9, 0)


def views_of(spec, order):
    strides = caches.compute_layout_strides(spec, BLOCKS, 2, order)
    size = BLOCKS * 2 * spec.page_size_bytes
    tensor = caches.KVCacheTensor(size, LAYERS, layer_stride=strides[0], block_stride=strides[1])
    return caches.create_kv_cache_views(torch.zeros(size, dtype=torch.int8), spec, BLOCKS, order, tensor)


def layer(view, dtype_name):
    return types.SimpleNamespace(kv_cache=view, kv_cache_dtype=dtype_name)


def pool_of(layers, backends):
    by_name = dict(zip(LAYERS, layers, strict=True))
    backends = dict(zip(LAYERS, map(layout.BackendId.of, backends), strict=True))
    group = layout.CacheGroup(0, "FullAttentionSpec", BLOCK, None, by_name, [], backends)
    return layout.make_pool("kv", group, BLOCKS, BLOCK, 0)


def changed_slots(layers, backends):
    pool, gaps = pool_of(layers, backends)
    assert not gaps, gaps
    fingerprints = TorchOps().fingerprints(SlotHasher(pool.kv, "seed"), torch.arange(BLOCKS * BLOCK))[0]
    return fingerprints.nonzero().flatten().tolist()


def attention_views(order, dtype, width=WIDTH):
    return views_of(caches.AttentionSpec(block_size=BLOCK, num_kv_heads=HEADS, head_size=width, dtype=dtype), order)


def standard(order, name, dtype):
    """With vLLM's own kernel."""
    views = attention_views(order, dtype)
    token = torch.ones(1, HEADS, WIDTH, dtype=dtype)
    one = torch.ones(1)
    keys, values = views[1].transpose(1, 2).split(WIDTH, -1)
    writers.triton_reshape_and_cache_flash(token, token, keys, values, torch.tensor([SLOT]), "auto", one, one)
    return changed_slots([layer(view, name) for view in views], [TritonAttentionBackend] * 2)


def per_token_scales(order):
    """Only the scales are written, through the backend's own views of them."""
    views = attention_views(order, torch.int8, WIDTH + 4)
    impl = types.SimpleNamespace(_k_scale_cache=None, _v_scale_cache=None, _set_kv_ptr_range=False)
    TritonAttentionImpl._ensure_scale_caches(impl, views[1])
    views[1].zero_()  # it starts every scale at 1
    for scales in (impl._k_scale_cache, impl._v_scale_cache):
        scales[divmod(SLOT, BLOCK)] = 0.5
    return changed_slots([layer(view, "int8_per_token_head") for view in views], [TritonAttentionBackend] * 2)


@triton.jit
def write_index(keys, scales, slot, block, stride, older: tl.constexpr):
    offsets = tl.arange(0, 128)
    values = offsets.to(tl.float32) + 1
    if older:
        _fp8_quant_and_cache_write(values, offsets < 128, slot, keys, scales, block, stride // block, offsets, 128)
    else:
        _fp8_quant_and_cache_write(
            values, offsets < 128, slot, keys, scales, block, stride, offsets, 128, False, 16, 16, False, 448.0, False
        )


def sparse_layers(order, name, dtype, indexer_class=DeepseekV32IndexerCache):
    sizes = {"block_size": BLOCK, "num_kv_heads": 1}
    latents = caches.MLAAttentionSpec(**sizes, head_size=576, dtype=dtype, cache_dtype_str=name)
    indexer = indexer_class.__new__(indexer_class)
    torch.nn.Module.__init__(indexer)
    indexer.bind_kv_cache(views_of(caches.MLAAttentionSpec(**sizes, head_size=132, dtype=torch.uint8), order)[1])
    layers = [layer(views_of(latents, order)[0].squeeze(1), name), indexer]
    return layers, [FlashMLASparseBackend, indexer.get_attn_backend()]


def sparse_latents(order):
    layers, backends = sparse_layers(order, "fp8_ds_mla", torch.uint8)
    layers[0].kv_cache[divmod(SLOT, BLOCK)] = 1
    return changed_slots(layers, backends)


def sparse_index(order, name, dtype, only_scale=False):
    """With vLLM's own kernel, which puts this token's key and scale in other tokens' rows of the tensor."""
    layers, backends = sparse_layers(order, name, dtype)
    cache = layers[1].kv_cache
    keys = torch.zeros(cache.untyped_storage().nbytes(), dtype=torch.uint8) if only_scale else cache
    older = "SHUFFLE" not in inspect.signature(_fp8_quant_and_cache_write.fn).parameters
    write_index[(1,)](keys.view(torch.float8_e4m3fn), cache.view(torch.float32), SLOT, BLOCK, cache.stride(0), older)
    assert not cache[divmod(SLOT, BLOCK)].all()
    return changed_slots(layers, backends)


class TiledIndexerCache(DeepseekV32IndexerCache):
    """As ROCm's, which differs only in how its kernels fill a page."""


changed = {}
for order in KVCacheLayout:
    for kind in (("auto", torch.float32), ("auto", torch.float16), ("fp8", torch.uint8)):
        changed[f"{order.name} {kind}"] = standard(order, *kind)
    changed[f"{order.name} per-token scales"] = per_token_scales(order)
    changed[f"{order.name} latents"] = sparse_latents(order)
    changed[f"{order.name} index"] = sparse_index(order, "fp8_ds_mla", torch.uint8)
    changed[f"{order.name} index beside bfloat16"] = sparse_index(order, "auto", torch.bfloat16)
    changed[f"{order.name} index's scale"] = sparse_index(order, "fp8_ds_mla", torch.uint8, only_scale=True)
plain = attention_views(KVCacheLayout.LHBNC, torch.uint8)
rocm_aiter_ops.is_shuffle_kv_cache_enabled = lambda: True
gaps = {
    "AITER": pool_of([layer(view, "auto") for view in plain], [AiterFlashAttentionBackend] * 2)[1],
    "nvfp4": pool_of([layer(view, "nvfp4") for view in plain], [TritonAttentionBackend] * 2)[1],
    "another indexer": pool_of(*sparse_layers(KVCacheLayout.LBNHC, "fp8_ds_mla", torch.uint8, TiledIndexerCache))[1],
}
print(json.dumps([changed, gaps]))
