"""What SGLang takes from compiled packages or from a GPU, done slowly on a CPU. Its bookkeeping is left as it is."""

import copy
import functools
import importlib.util
import itertools
import os

import torch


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

    def forward(self, layer, forward_batch, mixed_qkv, a, b, **options):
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
                states[slot] = states[slot] * 0.98 + values[token, :, :, None] * keys[token, :, None, :]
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
