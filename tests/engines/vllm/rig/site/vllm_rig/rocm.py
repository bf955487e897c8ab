"""ROCm's backends as on an MI300, with their own specs, metadata builders and views of the cache."""

import itertools
import sys
import types
from unittest import mock

import torch

from vllm_rig import kernels, stand_ins
from vllm_rig.account import note
from vllm_rig.platform import RigPlatform


def _pretend_mi300():
    """vLLM's ROCm modules ask for the device's name as they are imported, and import AITER's kernels."""
    device = types.SimpleNamespace(gcnArchName="gfx942")
    with mock.patch.object(torch.cuda, "get_device_properties", lambda *args: device):
        import vllm.platforms.rocm  # noqa: F401

    aiter = mock.MagicMock(__spec__=None)
    aiter.get_mla_metadata_info_v1.return_value = [(1, torch.int32)] * 6
    sys.modules["aiter"] = aiter
    sys.modules["aiter.ops.triton.unified_attention"] = types.SimpleNamespace(unified_attention=_unified_attention)


def _unpinned_zeros(*args, pin_memory=False, **kwargs):
    return torch.zeros(*args, **kwargs)


def _unified_attention(**given):
    note("ROCM_AITER_UNIFIED_ATTN")
    kernels._attend(**given)


def _paged_attention(query, output, key_cache, value_cache, block_table, query_start_loc, seq_lens, sm_scale, **more):
    note("ROCM_ATTN")
    keys = key_cache.permute(0, 3, 1, 2, 4).flatten(3).contiguous()
    values = value_cache.permute(0, 3, 1, 2).contiguous()
    kernels._attend(query, keys, values, output, query_start_loc, seq_lens, sm_scale, (-1, -1), block_table)


def _flash_attention(self, layer, query, key, value, kv_cache, given, output, **more):
    """One function in place of its kernels for decodes, extends and prefills."""
    note("ROCM_AITER_FA")
    tables = given.query_start_loc, given.seq_lens, self.scale, self.sliding_window, given.block_table
    kernels._attend(query, *self._split_kv_cache(kv_cache), output, *tables)
    return output


def attention():
    """The layers take turns, so that one start has all three backends. ROCM_ATTN writes with vLLM's Triton kernel."""

    def change():
        _pretend_mi300()
        from vllm.model_executor.layers.attention import attention as layers
        from vllm.v1.attention.backends import rocm_aiter_fa, rocm_aiter_unified_attn, rocm_attn

        backends = itertools.cycle(
            [
                rocm_aiter_fa.AiterFlashAttentionBackend,
                rocm_attn.RocmAttentionBackend,
                rocm_aiter_unified_attn.RocmAiterUnifiedAttentionBackend,
            ]
        )
        layers.get_attn_backend = lambda *args, **kwargs: next(backends)
        rocm_attn.chunked_prefill_paged_decode = _paged_attention
        rocm_attn.has_native_kv_cache_layout = lambda *caches: False
        rocm_aiter_fa.AiterFlashAttentionImpl.forward = _flash_attention
        rocm_aiter_fa.torch = types.SimpleNamespace(**vars(torch) | {"zeros": _unpinned_zeros})
        torch.ops._C_cache_ops.reshape_and_cache_flash = kernels._store
        torch.cuda.get_device_capability = lambda device: (9, 4)

    stand_ins._in_workers(change)


def latent_attention():
    """The decode kernel gets the slot of each token, as AITER's builder has listed them."""
    backend = "vllm.v1.attention.backends.mla.rocm_aiter_mla.AiterMLABackend"
    RigPlatform.get_attn_backend_cls = classmethod(lambda *args, **kwargs: backend)

    def decode(self, query, cache, given, layer):
        note("ROCM_AITER_MLA")
        query = torch.cat(query, -1) if isinstance(query, tuple) else query
        rows = cache.view(-1, cache.shape[-1])
        outputs = []
        for index, (start, stop) in enumerate(itertools.pairwise(given.decode.paged_kv_indptr.tolist())):
            keys = rows[given.decode.paged_kv_indices[start:stop].long()].float()
            outputs.append((query[index].float() @ keys.T * self.scale).softmax(-1) @ keys[:, : self.kv_lora_rank])
        return torch.stack(outputs).to(query.dtype), None

    def change():
        _pretend_mi300()
        from vllm.v1.attention.backends.mla import rocm_aiter_mla

        stand_ins.latent_attention()
        rocm_aiter_mla.AiterMLAImpl.forward_mqa = decode

    stand_ins._in_workers(change)
