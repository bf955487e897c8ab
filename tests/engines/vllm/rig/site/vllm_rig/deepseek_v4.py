"""DeepSeek V4's NVIDIA model on a CPU. Its layers, caches, metadata builders and DSpark drafter are the engine's own.

So are the Triton kernels that work out indices, and those that compress KV into its pages. Torch stands in for
attention, the two kernels that store a row for each token, hyper-connections and the experts.
"""

import itertools

import torch
from vllm import ModelRegistry
from vllm.forward_context import get_forward_context

from vllm_rig import faults
from vllm_rig.account import around, client, note
from vllm_rig.worker import RigWorker

VALUE_BYTES = 576  # of a row in fp8_ds_mla: 448 in fp8, then 64 in bfloat16
NOPE = 448


def _rows(cache, slots):
    """Where the rows' values and their scales are, in the cache as [block, byte]."""
    size = cache.shape[1]
    blocks = (slots // size)[:, None]
    offsets = (slots % size)[:, None]
    return (blocks, offsets * VALUE_BYTES + torch.arange(VALUE_BYTES)), (
        blocks,
        size * VALUE_BYTES + offsets * 8 + torch.arange(8),
    )


def _store(cache, slots, kv):
    kv = kv[: len(slots)][slots >= 0].float()
    values, scales = _rows(cache, slots[slots >= 0])
    exponents = (kv[:, :NOPE].abs().amax(1, keepdim=True).clamp(min=1e-4) / 448).log2().ceil()
    nope = (kv[:, :NOPE] / exponents.exp2()).to(torch.float8_e4m3fn).view(torch.uint8)
    pages = cache.view(len(cache), -1)
    pages[values] = torch.cat([nope, kv[:, NOPE:].bfloat16().view(torch.uint8)], 1)
    pages[scales] = (exponents + 127).to(torch.uint8).expand(-1, 8)


def _load(cache, slots):
    values, scales = (cache.view(len(cache), -1)[where] for where in _rows(cache, slots.long()))
    factors = (scales[:, :7].float() - 127).exp2().repeat_interleave(64, 1)
    nope = values[:, :NOPE].contiguous().view(torch.float8_e4m3fn).float() * factors
    return torch.cat([nope, values[:, NOPE:].contiguous().view(torch.bfloat16).float()], 1).nan_to_num(0, 0, 0)


def _insert(self, q, kv, positions, metadata):
    if metadata:
        window = self.swa_cache_layer
        _store(window.kv_cache, metadata[window.prefix].slot_mapping, kv + positions[:, None] / 1024 * kv.std())
    return q


def _attend(self, q, kv, positions, output):
    """The window comes through the builder's indices. With so few compressed rows, the indexer selects them all."""
    output.zero_()
    metadata = get_forward_context().attn_metadata
    if not metadata:
        return
    window = metadata[self.swa_cache_layer.prefix]
    indices = [*window.decode_swa_indices[:, 0], *(window.prefill_swa_indices[:, 0] if window.num_prefills else ())]
    bounds = window.query_start_loc.tolist()
    for row, (start, stop) in enumerate(itertools.pairwise(bounds)):
        if start == stop:
            continue
        wanted = torch.stack(indices[start:stop]).long()
        slots = wanted[wanted >= 0].unique()
        keys = _load(self.swa_cache_layer.kv_cache, slots)
        visible = (wanted[:, :, None] == slots).any(1)
        if self.compress_ratio > 1:
            size = self.kv_cache.shape[1]
            counts = (positions[start:stop] + 1) // self.compress_ratio
            entries = torch.arange(int(counts.max()))
            blocks = metadata[self.prefix].block_table[row, entries // size]
            keys = torch.cat([keys, _load(self.kv_cache, blocks * size + entries % size)])
            visible = torch.cat([visible, entries < counts[:, None]], 1)
        scores = (q[start:stop].float() @ keys.T * self.scale).masked_fill(~visible[:, None], -1e9)
        output[start:stop] = scores.softmax(-1) @ keys


def _save_states(kv, score, ape, positions, state_cache, slot_mapping, block_size, compress_ratio, **more):
    [rows] = torch.where(slot_mapping >= 0)
    slots = slot_mapping[rows]
    states = torch.cat([kv[rows], score[rows] + ape[positions[rows] % compress_ratio]], 1)
    state_cache[slots // block_size, slots % block_size] = states.float()


def _compress(original, *, positions, token_to_req_indices, slot_mapping, k_cache_metadata, compress_ratio, **more):
    """The real kernel, on only the tokens that end a group: the interpreter is slow even to return for the others."""
    [rows] = torch.where((positions[: len(slot_mapping)] + 1) % compress_ratio == 0)
    if len(rows):
        note("compression", ratio=compress_ratio, width=more["head_dim"])
        more |= {"num_actual": len(rows), "pdl_kwargs": {}, "compress_ratio": compress_ratio}
        original(
            positions=positions[rows],
            token_to_req_indices=token_to_req_indices[rows],
            slot_mapping=slot_mapping[rows],
            k_cache_metadata=type("Metadata", (), {"slot_mapping": k_cache_metadata.slot_mapping[rows]}),
            **more,
        )


def _normed(hidden):
    return torch.nn.functional.rms_norm(hidden.float(), hidden.shape[-1:], eps=1e-12).to(hidden.dtype)


def _decoder_layer(self, hidden, positions, *streams, **more):
    """One residual stream in place of the hyper-connections."""
    hidden = _normed(hidden if hidden.ndim == 2 else hidden[:, 0])
    return hidden + _normed(self.attn(positions, hidden, None)), None, None, None


class _NoExperts(torch.nn.Module):
    def __init__(self, *args, **kwargs):
        super().__init__()


def _replace_kernels():
    from vllm.models.deepseek_v4 import attention, compressor
    from vllm.models.deepseek_v4.nvidia import dspark, flashmla, model
    from vllm.v1.attention.backends.mla import indexer, sparse_swa

    model.DeepseekV4MoE = _NoExperts
    model.DeepseekV4DecoderLayer.forward = _decoder_layer
    for module in (model, dspark):
        module.collect_moe_layers = lambda *args, **kwargs: None
        module.mhc_post_tilelang = lambda hidden, *mixes: hidden[:, None].expand(-1, 4, -1)
        module.hc_head_fused_kernel_tilelang = lambda streams, *weights: streams[:, 0]
    dspark._insert_context_kv = lambda layer, kv, positions, slots: _store(layer.swa_cache_layer.kv_cache, slots, kv)

    layer = flashmla.DeepseekV4FlashMLAAttention
    layer.get_padded_num_q_heads = classmethod(lambda cls, heads: heads)
    layer._fused_qnorm_rope_kv_insert = _insert
    layer.forward_mqa = _attend
    layer._o_proj = lambda self, heads, positions: self.wo_b(heads[:, :, : self.o_lora_rank].flatten(1))
    flashmla.compute_fp8_einsum_recipe = lambda: (None, None)
    attention.fused_q_kv_rmsnorm = lambda q, kv, *weights: (_normed(q), _normed(kv))
    compressor._SAVE_PARTIAL_STATES_KERNEL = _save_states
    around(compressor, "compress_norm_rope_store_triton")(_compress)
    sparse_swa.get_mla_metadata = lambda: (None, None)
    indexer.num_compute_units = lambda device: 1
    torch.cuda.is_current_stream_capturing = lambda: False


def kernels():
    nvidia = "vllm.models.deepseek_v4.nvidia"  # the CPU's own model has no drafter
    ModelRegistry.register_model("DeepseekV4ForCausalLM", f"{nvidia}.model:DeepseekV4ForCausalLM")
    ModelRegistry.register_model("DSparkDraftModel", f"{nvidia}.dspark:DSparkDeepseekV4ForCausalLM")

    @around(RigWorker, "init_device")
    def init_device(original, self):
        original(self)
        _replace_kernels()


def group_of(worker, layer_name):
    groups = worker.model_runner.kv_cache_config.kv_cache_groups
    return next(index for index, group in enumerate(groups) if layer_name in group.layer_names)


def corrupt_row(reader, position):
    """One byte changes in the scales of the compressed row that has this position, in a block that the reader hits."""

    @around(RigWorker, "execute_model")
    def execute_model(original, self, output):
        for new in (each for each in output.scheduled_new_reqs if client(each.req_id) == reader):
            cache = self.get_model().model.layers[0].attn.kv_cache
            _, scales = _rows(cache, torch.tensor([new.block_ids[0][0] * cache.shape[1] + position // 4]))
            with torch.inference_mode():
                cache.view(len(cache), -1)[scales[0], scales[1][:, :1]] += 1
        return original(self, output)


def stale_state(reader, writer):
    """The reader's row starts with the writer's block, in the group that has the state for rows of 128 tokens."""

    def change(worker, name, tables):
        group = group_of(worker, worker.get_model().model.layers[1].attn.compressor.state_cache.prefix)
        faults._start_row_with(worker, name, tables[writer][group][:1], group)

    faults._while_decoding(reader, change)
