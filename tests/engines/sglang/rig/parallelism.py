"""Stand-ins and faults for pipeline and context parallelism, and for chunked local attention."""

import importlib
import itertools
import multiprocessing
import operator
import sys

import gpu_attention
import torch
from sglang.srt.layers.attention import attention_registry
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.runtime_context import get_parallel


def _module(name):
    return importlib.import_module(f"sglang.srt.{name}")


def forked():
    """The ranks inherit the imported engine, which saves most of their start."""
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *args, **options: None


def _attention(queries, keys, values, scale):
    """The queries are those of the last keys. Returns the output, and the log of each sum of exponentials."""
    groups = queries.shape[1] // keys.shape[1]
    queries, keys, values = queries.float(), keys.float(), values.float()
    scores = torch.einsum("qhd,khd->hqk", queries, keys.repeat_interleave(groups, 1)) * scale
    seen = torch.ones(len(queries), len(keys)).tril(len(keys) - len(queries)).bool()
    scores = scores.masked_fill(~seen, -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), values.repeat_interleave(groups, 1)), scores.logsumexp(-1)


def _flash_attn_with_kvcache(backend, q, k_cache, v_cache, page_table, cache_seqlens, cu_seqlens_q, **options):
    page_size = k_cache.shape[1]
    output = v_cache.new_zeros(*q.shape[:2], v_cache.shape[-1])
    log_sums = torch.zeros(q.shape[1], len(q))
    for row, (start, stop) in enumerate(itertools.pairwise(cu_seqlens_q.tolist())):
        positions = torch.arange(int(cache_seqlens[row]))
        entries = page_table[row].as_strided((page_table.stride(0),), (1,))  # a kernel goes by the stride
        slots = entries[positions // page_size].long(), positions % page_size
        queries = q[start:stop]
        keys = k_cache[slots]
        values = v_cache[slots]
        if options.get("qv") is not None:
            queries = torch.cat([queries, options["qv"][start:stop]], -1)
            keys = torch.cat([keys, values], -1)
        output[start:stop], log_sums[:, start:stop] = _attention(queries, keys, values, options["softmax_scale"])
    if options.get("out") is not None:
        output = options["out"].copy_(output)
    return (output, log_sums) if options.get("return_softmax_lse") else output


def flash_attention():
    """All of the real backend runs, and calls torch in place of its kernel."""
    owner = _module("layers.attention.flashattention_backend").FlashAttentionBackend
    forwards = owner.forward_decode, owner.forward_extend
    gpu_attention.backend("fa3")
    owner.forward_decode, owner.forward_extend = forwards
    owner.flash_attn_with_kvcache = _flash_attn_with_kvcache
    attention_registry.ATTENTION_BACKENDS["fa3"] = owner
    torch.cuda.current_stream = lambda *args: None
    latent_attention = _module("models.deepseek_v2").DeepseekV2AttentionMLA
    dispatch = latent_attention.dispatch_attn_forward_method

    def dispatching(self, batch):
        self.current_attention_backend = "fa3"  # which takes a key's two parts apart
        return dispatch(self, batch)

    latent_attention.dispatch_attn_forward_method = dispatching


def sharded_positions():
    """SGLang allows decode context parallelism, and allocates its wider pages, only if it sees a GPU."""
    state = _module("distributed.parallel_state")
    state.is_cuda = lambda: sys._getframe(1).f_code.co_name == "initialize_model_parallel"
    _module("mem_cache.allocation")._alloc_page_size = lambda batch: batch.token_to_kv_pool_allocator.page_size


def interleaved_attention():
    """The sparse backend's kernels, for a rank's share of the queries. The model has gathered the step's KV."""
    gpu_attention.backend("dsa")
    owner = _module("layers.attention.dsa_backend").DeepseekSparseAttnBackend
    attention_registry.ATTENTION_BACKENDS["dsa"] = owner
    indexer = _module("layers.attention.dsa.dsa_indexer").Indexer
    context = _module("layers.cp.utils")
    whole_step = owner.forward_extend
    index = indexer.forward

    def forward(self, q, k, v, layer, batch, *args, **options):
        if not context.is_cp_active(batch):
            return whole_step(self, q, k, v, layer, batch, *args, **options)
        self.kv_layers.layer(layer.layer_id).store(
            layer, _module("mem_cache.memory_pool").KVWriteLoc(batch.out_cache_loc[: len(k)]), k, v
        )
        cache = self.kv_layers.read(layer.layer_id)
        metadata = self.forward_metadata
        q = q.view(len(q), layer.tp_q_head_num, -1)
        output = q.new_zeros(len(q), layer.tp_q_head_num, layer.v_head_dim)
        for token, (row, length) in enumerate(
            zip(metadata.token_to_batch_idx, metadata.dsa_seqlens_expanded, strict=True)
        ):
            slots = metadata.page_table_1[row, :length].long()
            keys, values = gpu_attention.unpacked(cache.key()[slots], None)
            output[token : token + 1], _ = _attention(q[token : token + 1], keys, values, layer.scaling)
        return output.flatten(1)

    def gathering(self, x, q_lora, positions, forward_batch, layer_id, **options):
        if not context.is_cp_active(forward_batch):
            return index(self, x, q_lora, positions, forward_batch, layer_id)
        x = context.get_cp_strategy().materialize_full_indexer_k_cache(x, forward_batch)
        padding = x.new_zeros(len(forward_batch.out_cache_loc) - len(x), x.shape[1])
        return index(self, torch.cat([x, padding]), q_lora, positions, forward_batch, layer_id)

    owner.forward_extend = forward
    indexer.forward = gathering
    torch.cuda.current_stream = lambda *args: None


def interleaved_graphs(sizes):
    """Breakable prefill graphs, the default for GLM-5.2. A replay runs the layers on a rank's padded share."""
    gpu_attention.prefill_graphs(sizes)
    graphs = _module("model_executor.runner_backend.breakable_cuda_graph_backend").BreakableCudaGraphBackend

    def prepare(self, runner, **options):
        self.runner = runner

    def capture(runner):
        share = runner.prefill_cp_bcg_input
        share.bucket_local_tokens.update({size: share.required_local_tokens([size]) for size in sizes})

    def replay(self, key, batch, **options):
        positions = self.runner._get_layer_model_positions(batch)
        return self.runner.model_runner.model.model.forward(batch.input_ids, positions, batch, batch.input_embeds)

    graphs.__init__ = prepare
    graphs.replay = replay
    _module("model_executor.runner.prefill_cuda_graph_runner").PrefillCudaGraphRunner.capture = capture


def stale_kernel_table(table, columns, phase, only=None):
    """In the backend's `table`, b-table's last row has a-table's entries in `columns`. `only` picks ranks.

    b-table must be the last request of its step.
    """
    left = []

    def spoiling(forward):
        def spoiled(self, *args, **options):
            last = gpu_attention.running[-1]
            chosen = all(getattr(get_parallel(), name) == rank for name, rank in (only or {}).items())
            if chosen and last in ("a-table", "b-table"):
                metadata = self.forward_metadata
                entries = operator.attrgetter(table)(metadata)
                row = entries[-1 if phase == "extend" else 0].as_strided((entries.stride(0),), (1,))[slice(*columns)]
                if last == "a-table":
                    left[:] = [row.clone()]
                else:
                    row.copy_(left[0])
            return forward(self, *args, **options)

        return spoiled

    start = Scheduler.__init__

    def started(self, *args, **kwargs):
        start(self, *args, **kwargs)
        owner = type(self.tp_worker.model_runner.attn_backend)
        setattr(owner, f"forward_{phase}", spoiling(getattr(owner, f"forward_{phase}")))

    Scheduler.__init__ = started


def stale_prefix_row(index, rank):
    """One of the rows that this rank contributes to b-prefix's gathered prefix is a-prefix's."""
    model = _module("models.deepseek_v2").DeepseekV2ForCausalLM
    plan = model.prepare_context_parallel_metadata_for_dcp
    left = []

    def spoiled(*args, **options):
        metadata = plan(*args, **options)
        rows = metadata.dcp_local_prefix_kv_indices
        if len(rows) and get_parallel().attn_dcp_rank == rank:
            if gpu_attention.running == ["a-prefix"]:
                left[:] = [int(rows[index])]
            elif gpu_attention.running == ["b-prefix"]:
                rows[index] = left[0]
        return metadata

    model.prepare_context_parallel_metadata_for_dcp = spoiled
