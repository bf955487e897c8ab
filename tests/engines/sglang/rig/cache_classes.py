"""Write one slot of one part of each real cache class, through its own methods. Print whose fingerprints changed."""

import json

import torch
from sglang.srt.mem_cache import memory_pool
from sglang.srt.runtime_context import get_context

from kvforensics.engines.sglang.layout import device_pool
from kvforensics.probe.device.hashing import SlotHasher
from kvforensics.probe.device.torch_ops import TorchOps

SLOT = torch.tensor([77])
FP8 = torch.float8_e4m3fn
COMMON = {"size": 128, "page_size": 64, "layer_num": 3, "device": "cpu", "enable_memory_saver": False}
LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64}


def changed(cache, write):
    hasher = SlotHasher(device_pool("kv", cache, 0).kv, "seed")
    before = TorchOps().fingerprints(hasher, torch.arange(192))[0]
    write()
    return (TorchOps().fingerprints(hasher, torch.arange(192))[0] != before).nonzero().flatten().tolist()


def index(key, scale):
    return lambda: sparse.set_index_k_scale_buffer(
        2, SLOT, torch.full((1, 128), key).to(FP8), torch.full((1, 1), scale)
    )


with get_context().override_server_args():
    standard = memory_pool.MHATokenToKVPool(dtype=FP8, head_num=2, head_dim=8, enable_alt_stream=False, **COMMON)
    latent = memory_pool.MLATokenToKVPool(dtype=torch.bfloat16, **LATENT, **COMMON)
    sparse = memory_pool.DSATokenToKVPool(dtype=FP8, index_head_dim=128, kv_cache_dim=656, **LATENT, **COMMON)
    writes = {
        "fp8 values": changed(
            standard, lambda: standard.get_value_buffer(2).view(torch.uint8)[SLOT[0], -1, -1:].fill_(1)
        ),
        "latent": changed(latent, lambda: latent.get_key_buffer(2)[SLOT[0], 0, -1:].fill_(1)),
        "sparse latent": changed(sparse, lambda: sparse.get_key_buffer(2).view(torch.uint8)[SLOT[0], 0, -1:].fill_(1)),
        "indexer key": changed(sparse, index(1.0, 0.0)),
        "indexer scale": changed(sparse, index(1.0, 0.3)),
    }
print(json.dumps(writes))
