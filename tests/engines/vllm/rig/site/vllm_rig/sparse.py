"""FlashMLA's sparse backend on `fp8_ds_mla`. vLLM's own builders and kernel turn positions into slots."""

import torch
from vllm import _custom_ops
from vllm.forward_context import get_forward_context

from vllm_rig import stand_ins
from vllm_rig.account import note
from vllm_rig.platform import RigPlatform

FP8 = torch.float8_e4m3fn
BLOCK = 64
INDEX_KEY = 128


def _quantize(values, *args, **kwargs):
    """With a scale for each 128 values."""
    groups = values.float().unflatten(-1, (-1, 128))
    scales = groups.abs().amax(-1).clamp(min=1e-4) / 448
    return (groups / scales[..., None]).flatten(-2).to(FP8), scales


def _store(latents, ropes, cache, slots, **scales):
    """A row is 512 fp8 latents, their four scales, and 64 bfloat16 rotary values."""
    [tokens] = torch.where(slots >= 0)
    parts = *_quantize(latents[tokens]), ropes[tokens].bfloat16()
    cache[slots[tokens] // BLOCK, slots[tokens] % BLOCK] = torch.cat([part.view(torch.uint8) for part in parts], -1)


def _load(rows):
    latents, scales, ropes = (part.contiguous() for part in rows.split([512, 16, 128], -1))
    latents = latents.view(FP8).float() * scales.view(torch.float32).repeat_interleave(128, -1)
    return torch.cat([latents, ropes.view(torch.bfloat16).float()], -1)


def _gather(src_cache, dst, block_table, workspace_starts, batch_size, seq_starts):
    for row in range(batch_size):
        start, stop = workspace_starts[row : row + 2].tolist()
        positions = seq_starts[row] + torch.arange(stop - start)
        dst[start:stop] = _load(src_cache[block_table[row, positions // BLOCK].long(), positions % BLOCK])


def _attend(q, k_cache, indices, softmax_scale, **more):
    note("sparse attention")
    slots, places = indices[0].long().clamp(min=0).unique(return_inverse=True)
    keys = _load(k_cache[slots // BLOCK, slots % BLOCK, 0])[places]
    scores = (q[0].float() @ keys.mT * softmax_scale).masked_fill(indices[0, :, None] < 0, -torch.inf)
    return (scores.softmax(-1) @ keys[..., :512]).to(q.dtype)[None], scores.logsumexp(-1).T[None]


def _index(self, hidden_states, queries, keys, weights):
    """Stores the index keys. No request is longer than `index_topk`, so each token selects all that it may see."""
    given = get_forward_context().attn_metadata[self.k_cache.prefix]
    [tokens] = torch.where(given.slot_mapping >= 0)
    slots = given.slot_mapping[tokens]
    pages = self.k_cache.kv_cache.flatten(1).split([BLOCK * INDEX_KEY, BLOCK * 4], 1)
    for part, values in zip(pages, _quantize(keys[tokens]), strict=True):
        part.unflatten(1, (BLOCK, -1))[slots // BLOCK, slots % BLOCK] = values.view(torch.uint8)
    lengths = [given.decode.seq_lens.flatten()] if given.decode else []
    lengths += [chunk.cu_seqlen_ke - chunk.cu_seqlen_ks for chunk in given.prefill.chunks] if given.prefill else []
    lengths = torch.cat(lengths)
    positions = torch.arange(self.topk_tokens)
    self.topk_indices_buffer[: len(lengths)] = torch.where(positions < lengths[:, None], positions, -1)
    return self.topk_indices_buffer


def attention():
    backend = "vllm.v1.attention.backends.mla.flashmla_sparse.FlashMLASparseBackend"
    RigPlatform.get_attn_backend_cls = classmethod(lambda *args, **kwargs: backend)
    original = RigPlatform.check_and_update_config

    def configure(config):
        original(config)
        config.cache_config.block_size = BLOCK  # the CPU platform gives latent attention 16

    RigPlatform.check_and_update_config = staticmethod(configure)

    def change():
        from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer
        from vllm.model_executor.models import deepseek_v2
        from vllm.v1.attention.backends.mla import flashmla_sparse, index_group
        from vllm.v1.worker.workspace import init_workspace_manager

        init_workspace_manager(torch.device("cpu"))  # as the GPU worker does
        torch.accelerator.current_device_index = lambda: 0
        index_group.current_stream = torch.Stream  # the CPU's placeholder cannot wait for an event
        SparseAttnIndexer.forward_cpu = _index
        deepseek_v2.per_token_group_quant_fp8 = _quantize
        flashmla_sparse.flash_mla_with_kvcache = _attend
        flashmla_sparse.get_mla_metadata = lambda: (None, None)
        _custom_ops.concat_and_cache_mla = _store
        _custom_ops.cp_gather_and_upconvert_fp8_kv_cache = _gather
        _custom_ops.concat_mla_q = lambda latents, ropes, out: out.copy_(torch.cat([latents, ropes], -1))

    stand_ins._in_workers(change)
