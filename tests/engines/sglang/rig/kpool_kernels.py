"""GLM-5.3-Flash's kernels in torch. Its backend, pools and the plans for its pooled indexer are the real ones."""

import importlib

import drafters
import fp8_cache
import stand_ins
import torch


def _module(name):
    return importlib.import_module(f"sglang.{name}")


def _store(buf, index, keys):
    """A page has 64 pooled keys, and then their scales."""
    page, row = divmod(int(index), 64)
    buf[page, : 64 * 128].view(64, 128)[row] = keys.float().mean(0).to(torch.float8_e4m3fn).view(torch.uint8)
    buf[page, 64 * 128 :].view(torch.float32)[row] = 1


def _ring(tail, start, count):
    return torch.arange(int(start), int(start + count)) % tail.shape[1]


def assemble(pool, buf, chunk_k, tail_k, req_pool_idx, n_from_tail, chunk_src_start, tail_logical_base, loc, **options):
    for row, count, token, start, index in zip(
        req_pool_idx, n_from_tail, chunk_src_start, tail_logical_base, loc, strict=True
    ):
        own = chunk_k[token : token + pool.index_kpool - count]
        _store(buf, index, torch.cat([tail_k[row, _ring(tail_k, start, count)], own]))


def scatter_tails(chunk_k, tail_k, req_pool_idx, dst_logical_start, chunk_src_start, n_write, **options):
    for row, start, token, count in zip(req_pool_idx, dst_logical_start, chunk_src_start, n_write, strict=True):
        tail_k[row, _ring(tail_k, start, count)] = chunk_k[token : token + count]


def decode(pool, buf, tail_k, key, block_tables, req_pool_indices, positions, out_cache_loc, **options):
    size = pool.index_kpool
    for token in out_cache_loc.nonzero().flatten().tolist():
        row = req_pool_indices[token]
        position = int(positions[token])
        tail_k[row, position % tail_k.shape[1]] = key[token]
        if position % size == size - 1:
            group = position // size
            page = block_tables[token, group // 64 * size] // size
            _store(buf, page * 64 + group % 64, tail_k[row, _ring(tail_k, position + 1 - size, size)])


def verify(pool, layer_id, plan, keys, out_cache_loc):
    size = pool.index_kpool
    count = plan.num_draft_tokens
    tail_k, _ = pool.get_compress_tail_buffers(layer_id)
    for index in out_cache_loc[::count].nonzero().flatten().tolist():
        row = plan.req[index]
        start = int(plan.write_start[index])
        tail_k[row, _ring(tail_k, start, count)] = keys[index * count : (index + 1) * count]
        for group in range((start + count) // size - start // size):
            pooled = tail_k[row, _ring(tail_k, plan.tail_logical_start[index] + group * size, size)]
            _store(pool.get_index_k_with_scale_buffer(layer_id), plan.write_loc[index, group], pooled)


def indexer_forward(self, x, q_lora, positions, forward_batch, layer_id, **options):
    """It stores its keys, and picks every token."""
    backend = _module("srt.model_executor.forward_context").get_attn_backend()
    if not getattr(backend, "full_attn_backend", backend).is_target:
        return
    metadata = backend.get_indexer_metadata(layer_id, forward_batch)
    keys = self.wk(x)[0].bfloat16()
    if forward_batch.forward_mode.is_target_verify():
        plan = metadata.attn_metadata.kpool_write_plan
        verify(backend.token_to_kv_pool, layer_id, plan, keys, forward_batch.out_cache_loc)
    else:
        self._compress_write(x, keys, positions, forward_batch, layer_id, metadata, gate_score=keys)


def install():
    stand_ins.latent_attention()
    stand_ins.recurrence()
    fp8_cache.allow()
    drafters.weights()

    kernels = _module("srt.layers.attention.dsa.kpool_fp8_index")
    kernels.kpool_assemble_softmax_rotate_write_cache = assemble
    kernels.scatter_kpool_tail_updates = scatter_tails
    kernels.kpool_decode_update_and_maybe_write_cache = decode
    _module("srt.layers.attention.dsa.dsa_indexer_kpool").IndexerKPool.forward = indexer_forward
    plans = _module("srt.layers.attention.dsa.kpool_plan")
    plans.is_cuda = lambda: True  # or the plans for decode steps are left out
    plans.build_kpool_topk_v2_plan = lambda lengths: None

    gated_delta = _module("srt.layers.attention.linear.gdn_backend").GDNAttnBackend
    kda = _module("srt.layers.attention.linear.kda_backend").KDAAttnBackend
    forward_extend = kda.forward_extend
    kda.forward_extend = lambda self, layer, forward_batch, **inputs: (
        forward_extend if forward_batch.forward_mode.is_target_verify() else gated_delta.forward_extend
    )(self, layer, forward_batch, **inputs)
    for name in ("forward_decode", "_track_mamba_state_decode"):
        setattr(kda, name, getattr(gated_delta, name))
    _module("srt.models.deepseek_v2").DeepseekV2AttentionMLA.attn = property(lambda self: self.attn_mqa)


def drafts():
    """A verify step has the same decaying sum as in a gated delta net."""
    stand_ins.drafts()
    stand_ins.recurrence_with_drafts()
    gated_delta = _module("srt.layers.attention.linear.gdn_backend")
    kda = _module("srt.layers.attention.linear.kda_backend")
    kda.KDAKernelDispatcher.target_verify = gated_delta.GDNKernelDispatcher.target_verify
    kda.KDAKernelDispatcher.tree = None, None
    kda.causal_conv1d_update = lambda inputs, *args, **options: inputs
    torch.cuda.synchronize = lambda *args: None  # after the MTP layer takes the target's head
