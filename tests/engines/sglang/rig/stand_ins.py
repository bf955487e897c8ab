"""What SGLang takes from compiled packages or from a GPU, done slowly on a CPU. Its bookkeeping is left as it is."""

import copy
import functools
import importlib.util
import itertools
import os

import torch

_DECAY = 0.98


def _module(name):
    return importlib.import_module(f"sglang.{name}")


def streams():
    def unpinned(make):
        return lambda *args, pin_memory=False, **kwargs: make(*args, **kwargs)

    torch.empty, torch.zeros, torch.tensor = map(unpinned, (torch.empty, torch.zeros, torch.tensor))
    torch.Tensor.pin_memory = lambda self: self
    torch.Tensor.record_stream = lambda self, stream: None
    torch.cpu.Stream.__init__ = lambda self, *args, **kwargs: None


def late_device():
    """Results reach the recorder some steps late, as they do from a GPU."""
    d2h_queue = importlib.import_module("kvforensics.probe.device.d2h_queue")
    scheduler = _module("srt.managers.scheduler").Scheduler
    turns = [0]
    run_batch = scheduler.run_batch
    on_idle = scheduler.on_idle

    class Marker:
        def __init__(self):
            self._due = turns[0] + 3

        def query(self):
            return turns[0] >= self._due

    def counted(method, passed):
        @functools.wraps(method)
        def counting(self, *args):
            turns[0] += passed
            return method(self, *args)

        return counting

    scheduler.run_batch = counted(run_batch, 1)
    scheduler.on_idle = counted(on_idle, 3)
    d2h_queue.start_copy = lambda tensors: ([each.clone() for each in tensors], Marker() if tensors else None)


def drafts():
    """SGLang has Triton versions of its kernels for speculative decoding, which run interpreted."""
    homes = ("cache_locs", "eagle", "spec_tree", "reconstruct_tree")
    names = [f"kernels.ops.speculative.{name}" for name in homes] + ["srt.mem_cache.allocation"]
    names = [name for name in names if importlib.util.find_spec(f"sglang.{name}")]
    _module("srt.mem_cache.memory_pool").copy_all_layer_kv_cache_func = lambda *args: None  # only warmed up
    os.environ["SGLANG_NATIVE_MOVE_KV_CACHE"] = "1"
    for name in [
        *names,
        "srt.speculative.spec_utils",
        "srt.speculative.eagle_utils",
        "srt.speculative.eagle_worker_common",
    ]:
        vars(_module(name)).update(_is_cpu=False, _is_xpu=True)


def host_tier():
    def transfer_kv_direct(src_layers, dst_layers, src_indices, dst_indices, page_size):
        for source, target in zip(src_layers, dst_layers, strict=True):
            target[dst_indices] = source[src_indices]

    streams()
    _module("srt.mem_cache.pool_host.common").ALLOC_MEMORY_FUNCS["cpu"] = lambda dims, dtype, **_: torch.zeros(
        dims, dtype=dtype
    )
    for name in ("mha", "mla"):
        _module(f"srt.mem_cache.pool_host.{name}").transfer_kv_direct = transfer_kv_direct


def host_tier_for_states():
    """A state's host pool has all layers of a slot together, so the KV's has that layout too."""

    def load(src_ptrs, dst_ptrs, src_indices, dst_indices, layer_id, page_size):
        for source, target in zip(src_ptrs, dst_ptrs, strict=True):
            target[dst_indices] = source[src_indices // page_size, layer_id, src_indices % page_size]

    def save(src_ptrs, dst_ptrs, src_indices, dst_indices, page_size):
        num_layers = len(src_ptrs) // len(dst_ptrs)
        for index, source in enumerate(src_ptrs):
            target = dst_ptrs[index // num_layers]
            target[dst_indices // page_size, index % num_layers, dst_indices % page_size] = source[src_indices]

    host_tier()
    for name in ("mha", "mamba"):
        module = _module(f"srt.mem_cache.pool_host.{name}")
        module.transfer_kv_per_layer_direct_pf_lf = load
        module.transfer_kv_all_layer_direct_lf_pf = save


def latent_attention():
    """Always through the latents in the pool."""
    model = _module("srt.models.deepseek_v2")
    ropes = _module("srt.layers.rotary_embedding.factory")
    ropes.get_rope_cpu = lambda *args: ropes.get_rope(*args[:8])
    model.DeepseekV2AttentionMLA.dispatch_attn_forward_method = lambda self, batch: model.AttnForwardMethod.MLA


def indexer():
    """GLM-5.3's layout. The indexer stores a key and a scale for each token, and picks every token."""

    def store_latents(self, layer, places, latents, values):
        """512 fp8 values, their four scales, and 64 bf16 values for the position."""
        scaled = (
            latents[..., :512].to(torch.float8_e4m3fn),
            torch.ones(len(latents), 1, 4),
            latents[..., 512:].bfloat16(),
        )
        self.kv_buffer[layer.layer_id][places.loc] = torch.cat([part.view(torch.uint8) for part in scaled], -1)

    def forward(self, x, q_lora, positions, forward_batch, layer_id, **options):
        pool = _module("srt.model_executor.forward_context").get_attn_backend().token_to_kv_pool
        keys = x.repeat(1, 2).to(torch.float8_e4m3fn)
        pool.set_index_k_scale_buffer(layer_id, forward_batch.out_cache_loc, keys, x[:, :1].float().contiguous())

    _module("srt.layers.attention.dsa.dsa_indexer").Indexer.forward = forward
    configurator = _module("srt.mem_cache.kv_cache_configurator")
    configurator.current_platform = copy.copy(configurator.current_platform)
    configurator.current_platform.is_cpu = lambda: False  # which would refuse fp8
    _module("srt.mem_cache.memory_pool").DSATokenToKVPool.set_kv_buffer = store_latents


def recurrence():
    """A plain decaying sum in place of the gated delta rule. It keeps its state where the real kernels do."""
    for name in ("mamba_hook", "model_hook"):
        _module(f"srt.arg_groups.{name}").validate_mamba_extra_buffer = lambda *args, **options: None  # wants a GPU
    streams()
    for name in ("fused_sigmoid_gating_delta_rule_update_cpu", "fused_gdn_gating_cpu"):
        setattr(torch.ops.sgl_kernel, name, None)
    backend = _module("srt.layers.attention.linear.gdn_backend").GDNAttnBackend
    forward_extend = backend.forward_extend

    def forward(self, layer, forward_batch, mixed_qkv, a, b, **options):
        if forward_batch.forward_mode.is_target_verify():  # see `recurrence_with_drafts`
            return forward_extend(self, layer, forward_batch, mixed_qkv, a, b, **options)
        cache = (
            self.state_layer_cache if hasattr(self, "state_layer_cache") else self.req_to_token_pool.mamba2_layer_cache
        )
        cache = cache(layer.layer_id)
        metadata = self.forward_metadata
        states = cache.temporal
        slots = metadata.mamba_cache_indices
        _, keys, values = mixed_qkv.tanh().view(len(mixed_qkv), 3, layer.num_v_heads, -1).unbind(1)
        output = torch.zeros_like(values)
        chunk_starts = []
        for slot, (start, stop) in zip(slots, itertools.pairwise(metadata.query_start_loc.tolist()), strict=False):
            for token in range(start, stop if slot > 0 else start):
                if (token - start) % self.mamba_chunk_size == 0:
                    chunk_starts.append(states[slot].clone())
                states[slot] = states[slot] * _DECAY + values[token, :, :, None] * keys[token, :, None, :]
                output[token] = states[slot].sum(-1)
        if forward_batch.forward_mode.is_decode():
            self._track_mamba_state_decode(forward_batch, cache.conv[0], states, slots)
        else:
            self._track_mamba_state_extend(forward_batch, torch.stack(chunk_starts)[None], states, metadata)
        return output[None]

    def track(self, batch, conv_states, states, slots):
        if (saving := batch.mamba_track_mask) is not None:
            states[self.forward_metadata.mamba_track_indices[: len(saving)][saving]] = states[slots[saving]]

    model = _module("srt.models.qwen3_next")
    for norm in (model.RMSNormGated, model.FusedRMSNormGated):
        norm.forward = lambda self, values, gate: (
            torch.nn.functional.rms_norm(values, values.shape[-1:]) * gate.sigmoid()
        )
    backend._track_mamba_state_decode = track
    backend.forward_decode = forward
    backend.forward_extend = forward


def recurrence_with_drafts():
    """The kernels of `recurrence` for a verify step, and for its commit. The real backend gives them their slots."""
    gdn = _module("srt.layers.attention.linear.gdn_backend")
    scatter = _module("kernels.ops.mamba.mamba_state_scatter_triton")
    configurator = _module("srt.mem_cache.kv_cache_configurator")

    def verify(self, *, k, v, ssm_states, cache_indices, intermediate_state_indices, cache_steps, **scratch):
        keys, values = (part[0].tanh().unflatten(0, (-1, cache_steps)) for part in (k, v))
        output = torch.zeros_like(values)
        for row, slot in enumerate(cache_indices[: len(keys)].clamp(min=0)):
            states = []
            for parent, key, value in zip(_parents(self, row, cache_steps), keys[row], values[row], strict=True):
                before = ssm_states[slot] if parent < 0 else states[parent]
                states.append(before * _DECAY + value[:, :, None] * key[:, None, :])
            output[row] = torch.stack(states).sum(-1)
            scratch_row = intermediate_state_indices[row]
            if scratch.get("u_states_buffer") is None:
                scratch["intermediate_states_buffer"][scratch_row] = torch.stack(states)
            else:
                scratch["u_states_buffer"][scratch_row] = values[row]
                scratch["k_states_buffer"][scratch_row] = keys[row]
        return output.flatten(0, 1)[None]

    def convolve(self, inputs, *args, retrieve_next_token, retrieve_next_sibling, **options):
        self.tree = retrieve_next_token, retrieve_next_sibling
        return inputs

    def replay(states, values, keys, decays, slots, rows, drafts, dest_indices=None):
        targets = slots if dest_indices is None else dest_indices
        for slot, row, draft, target in zip(slots, rows, drafts.tolist(), targets, strict=True):
            state = states[:, slot]
            for step in range(draft + 1):
                state = state * _DECAY + values[:, row, step, :, :, None] * keys[:, row, step, :, None, :]
            if draft >= 0:
                states[:, target] = state

    def copy_chosen(states, scratch, slots, drafts, rows=None):
        [chosen] = ((drafts >= 0) & (slots >= 0)).nonzero(as_tuple=True)
        states[:, slots[chosen].long()] = scratch[:, chosen if rows is None else rows[chosen], drafts[chosen].long()]

    gdn.GDNKernelDispatcher.target_verify = verify
    gdn.GDNKernelDispatcher.verify_conv_update = property(
        lambda self: functools.partial(convolve, self), lambda *_: None
    )
    gdn.GDNAttnBackend._assert_lossless_verify_kernel = lambda self: None
    _module("srt.layers.attention.hybrid_linear_attn_backend")._reconstruct_ssm_from_tuples = replay
    scatter.fused_mamba_state_scatter_with_mask = copy_chosen
    scatter.fused_conv_window_scatter_with_mask = copy_chosen
    scatter._conv_multi_eligible = lambda pairs: False
    # As on a GPU, a chain keeps each draft's inputs in place of its state, and the commit replays them.
    configurator.KVCacheConfigurator._linear_lossless_verify_enabled = lambda self: (
        self.hybrid_gdn_config is not None and configurator.get_spec().speculative_eagle_topk == 1
    )


def _parents(dispatcher, row, width):
    """Each draft's parent, or -1."""
    first_children, siblings = dispatcher.tree
    parents = list(range(-1, width - 1))
    for parent in range(width if first_children is not None else 0):
        child = int(first_children[row, parent])
        while child >= 0:
            parents[child] = parent
            child = int(siblings[row, child])
    return parents
