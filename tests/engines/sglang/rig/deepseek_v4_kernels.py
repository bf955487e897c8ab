"""DeepSeek V4's CUDA kernels in torch. Its backend, pools, compressors and Triton metadata kernels are the real ones.

The compressor's planner is CUDA too, so `plan_decode` and `plan_prefill` follow SGLang's c_plan.cuh.
"""

import importlib
import os
import sys
from types import SimpleNamespace

import drafters
import fp8_cache
import gpu_attention
import stand_ins
import torch


def _module(name):
    return importlib.import_module(f"sglang.{name}")


def _values(cache, page_size, width):
    """A page has a row for each entry, and then their scales. Only the first `width` bytes of a row are used here."""
    row_bytes = 576 if width == 512 else width
    return cache.view(torch.uint8).flatten(1)[:, : page_size * row_bytes].unflatten(1, (page_size, -1))[..., :width]


def store(cache, page_size, indices, values):
    rows = _values(cache, page_size, values.shape[-1])
    rows[indices // page_size, indices % page_size] = values.tanh().to(torch.float8_e4m3fn).view(torch.uint8)


def load(cache, page_size, indices):
    return _values(cache, page_size, 512)[indices // page_size, indices % page_size].view(torch.float8_e4m3fn).float()


def _state_slot(req_to_token, full_to_swa, ratio, page_size, ring, row, position):
    if ratio == 128:
        return row * ring + position % ring
    slot = int(full_to_swa[req_to_token[row, max(position, 0)]])
    return slot // page_size * ring + slot % ring


def _packed(rows, width, padded_to=0):
    rows = rows + [[-1] * width] * (padded_to - len(rows))
    return torch.tensor(rows, dtype=torch.int32).view(-1, width).view(torch.uint8)


def plan_decode(rows, req_to_token, full_to_swa, seq_lens, ratio, page_size, ring, use_req_ring):
    plan = []
    for row, length in zip(rows.tolist(), seq_lens.tolist(), strict=True):
        cache = req_to_token, full_to_swa, ratio, page_size, ring, row
        slot = _state_slot(*cache, length - 1)
        plan.append([length, slot, _state_slot(*cache, max(length - 1 - ratio, 0)) // ratio, slot // ratio])
    return _packed(plan, 4)


def plan_prefill(rows, req_to_token, full_to_swa, seq_lens, counts, pinned, tokens, ratio, page_size, ring, _, padded):
    overlap = ratio if ratio == 4 else 0
    window = ratio + overlap
    kept_for_drafts = ring - window + 2 if ring > window else 0
    compressions = []
    writes = []
    token = 0
    for row, length, count in zip(rows.tolist(), seq_lens.tolist(), counts.tolist(), strict=True):
        cache = req_to_token, full_to_swa, ratio, page_size, ring, row
        first_written = min(length // ratio * ratio - overlap, length - kept_for_drafts)
        for done, position in enumerate(range(length - count, length), 1):
            if (position + 1) % ratio == 0:
                from_state = max(0, window - done)
                pages = [_state_slot(*cache, max(at, 0)) // ratio for at in (position - ratio, position)]
                compressions.append([position + 1, token | from_state << 16, *(pages if from_state else (-1, 0))])
            if position >= first_written or position % page_size >= page_size - overlap:
                writes.append([token, _state_slot(*cache, position)])
            token += 1
    return _packed(compressions, 4, tokens * padded), _packed(writes, 2, tokens * padded)


def compress(kv_score_buffer, kv_score_input, plan, head_dim, compress_ratio, **options):
    """The mean of a group's tokens, and at ratio 4 of the group before it."""
    window = 8 if compress_ratio == 4 else compress_ratio
    state = kv_score_buffer.flatten(0, 1)
    rows = plan[1].view(torch.int32)
    output = torch.zeros(len(rows), head_dim)
    if plan.is_decode:
        state[rows[:, 1]] = kv_score_input
    for index, (length, word, *pages) in enumerate(rows.tolist()):
        if length < 0 or length % compress_ratio:
            continue
        token, from_state = (index, window) if plan.is_decode else (word & 0xFFFF, word >> 16)
        earlier = kv_score_buffer[pages].flatten(0, 1)[-window:][max(0, window - length) : from_state]
        own = kv_score_input[token + 1 - window + from_state : token + 1]
        output[index] = torch.cat([earlier, own])[:, :head_dim].mean(0)
    if not plan.is_decode:
        writes = plan.plan_w.view(torch.int32)
        tokens, slots = writes[writes[:, 0] >= 0].T
        state[slots] = kv_score_input[tokens]
    return output


def store_compressed(compressed, plan, out_loc, kvcache, page_size, **options):
    lengths, words = plan[1].view(torch.int32).T[:2]
    tokens = torch.arange(len(lengths)) if plan.is_decode else words & 0xFFFF
    closed = (lengths > 0) & (lengths % plan.compress_ratio == 0)
    store(kvcache, page_size, out_loc[tokens[closed]], compressed[closed])


def _attend(query, keys, seen):
    scores = (query.flatten(1, -2) @ keys.transpose(-1, -2)).masked_fill(~seen[:, None], -1e9)
    return (scores * 0.05).softmax(-1) @ keys


def _listed(indices, lengths):
    indices = indices.flatten(1)[:, : int(lengths.max())]
    return indices.clamp(min=0), (indices >= 0) & (torch.arange(indices.shape[1]) < lengths[:, None])


def attend_in_pools(q, k_cache, indices, topk_length, extra_k_cache, extra_indices_in_kvcache, **options):
    slots, seen = _listed(indices, topk_length)
    keys = load(k_cache, k_cache.shape[1], slots)
    if extra_k_cache is not None:
        entries, also_seen = _listed(extra_indices_in_kvcache, options["extra_topk_length"])
        keys = torch.cat([keys, load(extra_k_cache, extra_k_cache.shape[1], entries)], 1)
        seen = torch.cat([seen, also_seen], 1)
    return [_attend(q, keys, seen)[:, None]]


def attend_in_workspace(q, kv, indices, topk_length, **options):
    rows, listed = _listed(indices, topk_length)
    seen = torch.zeros(len(q), len(kv)).scatter_add_(1, rows.long(), listed.float()) > 0
    return _attend(q, kv[:, 0].float(), seen), None, None


def select_every_entry(metadata):
    """The indexer's top-k, for a context that has no more than k entries."""
    indexer = metadata.indexer_metadata
    core = metadata.core_attn_metadata
    entries = torch.arange(min(core.index_topk, indexer.max_compressed_seq_len))
    size = indexer.compressed_page_size
    unseen = entries >= indexer.compressed_seq_lens[:, None]
    slots = indexer.page_table[:, entries // size] * size + entries % size
    core.c4_sparse_page_indices[:, : len(entries)] = slots.masked_fill(unseen, -1)
    if core.c4_sparse_raw_indices is not None:
        core.c4_sparse_raw_indices[:, : len(entries)] = torch.where(unseen, -1, entries)


def layer_forward(self, positions, hidden_states, forward_batch, **options):
    """Attention alone, without hyper-connections or experts."""
    backend = _module("srt.model_executor.forward_context").get_attn_backend()
    attention = self.self_attn
    x = hidden_states.mean(1)
    projected, _ = attention.wqkv_a(x)
    attention._compute_kv_to_cache(x, positions, forward_batch, backend, projected)
    if attention.indexer is not None:
        backend.forward_indexer_compressor(x, forward_batch, self.layer_id, attention.indexer.compressor)
        select_every_entry(backend.forward_metadata)
    if attention.compressor is not None:
        backend.forward_core_compressor(x, forward_batch, self.layer_id, attention.compressor)
    query = projected[:, None, -512:]
    arguments = attention.attn_mqa, forward_batch, attention.compress_ratio
    mixed = backend.forward(query, x, x, *arguments, save_kv_cache=False, attn_sink=attention.attn_sink)
    return hidden_states + mixed[..., : x.shape[1]], None, None, None


def keep_graph_addresses(backend):
    """The metadata is built within the graph, so each replay fills the tensors of the capture."""
    build = backend.init_forward_metadata_in_graph
    capture = gpu_attention.Replays.capture_one

    def built(self, batch):
        raw = self.forward_metadata
        build(self, batch)
        if hasattr(raw, "captured") and raw.captured:
            [captured] = raw.captured
            writes = captured.core_attn_metadata.swa_out_cache_loc
            captured.copy_(self.forward_metadata)
            captured.core_attn_metadata.swa_out_cache_loc = writes.copy_(captured.core_attn_metadata.swa_out_cache_loc)
            self.forward_metadata = captured
        elif hasattr(raw, "captured"):
            raw.captured.append(self.forward_metadata)

    def captured(self, key, forward, **options):
        self._backends[0].forward_metadata.captured = []
        capture(self, key, forward, **options)
        forward()

    backend.init_forward_metadata_in_graph = built
    gpu_attention.Replays.capture_one = captured


def install():
    os.environ.update(SGLANG_FP8_PAGED_MQA_LOGITS_TORCH="1", SGLANG_OPT_USE_TOPK_V2="0")  # no schedules for kernels
    stand_ins.streams()
    torch.cpu.empty_cache = lambda: None
    # On a CPU, SGLang would pad the one KV head to the number of ranks.
    _module("srt.model_executor.model_runner").adjust_config_with_unaligned_cpu_tp = lambda config, *args: config
    fp8_cache.allow()
    drafters.weights()
    ropes = _module("srt.layers.rotary_embedding.factory")
    ropes.get_rope_cpu = lambda *args: ropes.get_rope(*args[:8])

    model = _module("srt.models.deepseek_v4")
    model.DeepseekV4DecoderLayer.forward = layer_forward
    model.DeepseekV4DecoderLayer.hc_post = lambda self, streams, *mixes: streams
    model.DeepseekV4Model.hc_head = lambda self, streams, *weights: streams.mean(1)
    _module("kernels.ops.layernorm.mhc").hc_broadcast = lambda x, streams: x[:, None].repeat(1, streams, 1)
    _module("srt.layers.attention.dsv4.compressor").linear_bf16_fp32 = lambda x, weight: x @ weight.float().T

    planner = SimpleNamespace(plan_decode=plan_decode, plan_prefill=plan_prefill)
    _module("kernels.ops.attention.dsv4.compress")._jit_compress_plan_module = lambda: planner
    compressor = _module("srt.layers.attention.dsv4.compressor_v2")
    compressor.compress_forward = compress
    compressor.compress_norm_rope_store = store_compressed
    _module("srt.mem_cache.deepseek_v4_memory_pool").fused_k_norm_rope_flashmla = (
        lambda kv, out_loc, kvcache, page_size, **options: store(kvcache, page_size, out_loc, kv)
    )

    backend = _module("srt.layers.attention.deepseek_v4_backend")
    backend._create_flashmla_metadata = lambda: None
    backend.dequantize_k_cache_paged_dsv4 = lambda cache, indices, page_size, out, layout: out.copy_(
        load(cache, page_size, indices)[:, None]
    )
    backend.DeepseekV4AttnBackend._flash_mla_with_kvcache = staticmethod(attend_in_pools)
    backend.DeepseekV4AttnBackend.get_cpu_graph_seq_len_fill_value = lambda self: 1
    flash_mla = SimpleNamespace(flash_mla_sparse_fwd=attend_in_workspace)
    sys.modules["sglang.kernels.ops.attention.flash_mla_interface"] = flash_mla
    keep_graph_addresses(backend.DeepseekV4AttnBackend)
