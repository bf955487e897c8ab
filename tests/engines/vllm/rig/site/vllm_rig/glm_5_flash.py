"""GLM-5.3-Flash on a CPU. Its layers, caches and metadata builders are the engine's own, and so are the kernels that
fill the tail cache and pool its keys. Torch stands in for sparse attention and for the KDA layers.
"""

import itertools

import torch
from vllm import _custom_ops
from vllm.forward_context import get_forward_context

from vllm_rig import draft_states, faults
from vllm_rig.account import around, client, note
from vllm_rig.deepseek_v4 import group_of
from vllm_rig.platform import RigPlatform
from vllm_rig.worker import RigWorker


def _store_index(indexer, keys, positions, metadata):
    from vllm.models.glm5next.nvidia import sparse_indexer

    given = metadata[indexer.k_cache.prefix]
    tail_slots = metadata[indexer.tail_cache.prefix].slot_mapping
    pooled = indexer.k_cache.kv_cache
    tail = indexer.tail_cache.kv_cache
    ape = indexer.index_kpool_compress_ape
    sizes = indexer.index_kpool, indexer.head_dim
    if given.num_prefills:
        own = slice(given.num_decode_tokens, len(given.slot_mapping))
        sparse_indexer._kpool_compress_insert(keys[own], keys[own], ape, pooled, given.slot_mapping[own], *sizes, True)
        sparse_indexer.kpool_ops.kpool_seed_tail_cache(tail, keys[own], keys[own], tail_slots[own], *sizes)
    bounds = draft_states.last_batch().query_start_loc.tolist()[: given.num_decodes + 1]
    for own in itertools.starmap(slice, itertools.pairwise(bounds)):
        if (given.slot_mapping[own] >= 0).any():
            note("pooled in decode")
        rows = tail_slots[None, own], keys[None, own], keys[None, own], ape, given.slot_mapping[None, own]
        update = sparse_indexer.kpool_ops.kpool_decode_update_and_maybe_write_cache_batched
        update(pooled, tail, *rows, positions[None, own].int(), *sizes, round_scale=True)


def _attend(self, hidden_states, positions):
    """Contexts are shorter than the indexer's top k, so that every token is selected."""
    metadata = get_forward_context().attn_metadata
    outputs = torch.zeros_like(hidden_states)
    if not metadata or self.indexer.k_cache.prefix not in metadata:
        return outputs
    inputs = torch.nn.functional.rms_norm(hidden_states.float(), (self.hidden_size,), eps=1e-20).bfloat16()
    _store_index(self.indexer, inputs.repeat(1, 128 // self.hidden_size), positions, metadata)
    layer = self.mla_attn.mla_attn
    given = metadata[layer.layer_name]
    cache = layer.kv_cache
    size = cache.shape[1]
    [rows] = torch.where(given.slot_mapping >= 0)
    slots = given.slot_mapping[rows]
    cache[slots // size, slots % size] = inputs[rows].repeat(1, cache.shape[2] // self.hidden_size)
    for row, (start, stop) in enumerate(itertools.pairwise(given.query_start_loc.tolist())):
        context = torch.arange(int(positions[stop - 1]) + 1)
        keys = cache[given.block_table[row, context // size].long(), context % size, : self.hidden_size].float()
        scores = (inputs[start:stop].float() @ keys.T).masked_fill(context > positions[start:stop, None], -1e9)
        outputs[start:stop] = (scores / self.hidden_size).softmax(-1) @ keys
    return outputs


def _replace_kernels():
    from vllm.models.glm5next.common import attention, kda, mtp
    from vllm.v1.attention.backends.mla import flashmla_sparse, indexer
    from vllm.v1.worker.workspace import init_workspace_manager

    init_workspace_manager(torch.device("cpu"))
    draft_states.note_batches()
    attention.Glm5NextMLAAttention.forward = _attend
    kda.Glm5NextLinearAttention.forward = lambda self, hidden_states, positions: draft_states.delta_net(
        self, hidden_states
    )
    mtp.fused_eh_norm = lambda positions, embeddings, hidden, *weights: torch.cat([embeddings, hidden], 1)
    _custom_ops.causal_conv1d_weight_pack = lambda weights: weights[:, None]
    for module in (indexer, flashmla_sparse):
        module.num_compute_units = lambda device: 1
    torch.accelerator.current_device_index = lambda: 0
    torch.cuda.is_current_stream_capturing = lambda: False


def kernels():
    sparse = "vllm.v1.attention.backends.mla.flashmla_sparse.FlashMLASparseBackend"
    RigPlatform.get_attn_backend_cls = classmethod(lambda *args, **kwargs: sparse)

    @around(RigPlatform, "check_and_update_config")
    def keep_cache_config(original, platform, vllm_config):
        """The CPU's own MLA backend needs blocks of 16, and no prefix caching beside recurrent layers."""
        cache = vllm_config.cache_config
        kept = cache.block_size, cache.enable_prefix_caching
        cache.enable_prefix_caching = False
        original(vllm_config)
        cache.block_size, cache.enable_prefix_caching = kept

    @around(RigWorker, "init_device")
    def init_device(original, self):
        original(self)
        _replace_kernels()


def corrupt_row(reader, position):
    """One byte changes in the scale of the pooled key that has this position, in a block that the reader hits."""

    @around(RigWorker, "execute_model")
    def execute_model(original, self, output):
        for new in (each for each in output.scheduled_new_reqs if client(each.req_id) == reader):
            cache = self.get_model().model.layers[1].self_attn.indexer.k_cache
            block = new.block_ids[group_of(self, cache.prefix)][0]
            with torch.inference_mode():
                cache.kv_cache[block].view(-1)[cache.kv_cache.shape[1] * 128 + position // 4 * 4] += 1
        return original(self, output)


def stale_tail(reader, writer):
    """The reader's row has the writer's tail block."""

    def change(worker, name, tables):
        group = group_of(worker, worker.get_model().model.layers[1].self_attn.indexer.tail_cache.prefix)
        faults._start_row_with(worker, name, tables[writer][group], group)

    faults._while_decoding(reader, change)
