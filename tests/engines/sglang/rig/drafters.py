"""Stand-ins and faults for models that bring their own drafter: Qwen3.5, Gemma 4 and GLM-5.3."""

import importlib
import json
import os
import zlib

import gpu_attention
import stand_ins
import torch
from sglang.srt.managers.scheduler import Scheduler


def _module(name):
    return importlib.import_module(f"sglang.{name}")


def weights():
    """Random weights for `--load-format dummy`. The heads choose between two tokens, so many drafts are accepted."""

    def initialise(model):
        for name, parameter in model.named_parameters():
            torch.manual_seed(zlib.crc32(name.encode()))
            if parameter.is_floating_point():
                parameter.data.copy_(torch.randn(parameter.shape) * 0.2 + (parameter.ndim == 1))

    def narrowed(self, *args, **kwargs):
        logits = get_logits(self, *args, **kwargs)
        logits[:, :10] = -1e4
        logits[:, 12:] = -1e4
        return logits

    processor = _module("srt.layers.logits_processor").LogitsProcessor
    get_logits = processor._get_logits
    processor._get_logits = narrowed
    _module("srt.model_loader.loader").initialize_dummy_weights = initialise


def no_processor():
    """For a multimodal model that is sent only token ids, and has no tokenizer to load."""
    manager = _module("srt.managers.tokenizer_manager")
    for name in ("import_processors", "get_processor_wrapper", "get_mm_processor"):
        setattr(manager, name, lambda *args, **kwargs: None)


def _without_cpu_kernels(model, *kernels):
    """The model's module takes these from sgl_kernel as it is imported. Then it is made to use plain torch."""
    for name in kernels:
        setattr(torch.ops.sgl_kernel, f"{name}_cpu", None)
    module = _module(f"srt.models.{model}")
    module._is_cpu = False
    return module


def qwen3_5():
    stand_ins.recurrence()
    kernels = "fused_sigmoid_mul", "fused_qk_gemma_rmsnorm", "fused_qk_gemma_rmsnorm_with_gate"
    model = _without_cpu_kernels("qwen3_5", *kernels, "fused_qkvzba_split_reshape_cat_contiguous")
    model.fused_sigmoid_mul = lambda values, gate, **_: values * gate.reshape(values.shape).sigmoid()
    model._GDN_FUSED_QKVZBA_RATIOS = ()
    model._gdn_decode_fused_proj_conv = False


def gemma4():
    norms = "gemma_qkv_rmsnorm", "gemma_rmsnorm_residual_scalar", "gemma_dual_rmsnorm_residual_scalar"
    _without_cpu_kernels("gemma4_causal", *norms, "gemma4_fused_routing", "gemma_routing_post_topk")


def glm():
    stand_ins.latent_attention()
    stand_ins.indexer()
    torch.cuda.synchronize = lambda *args: None  # after the MTP layer takes the target's head


def frozen_attention(reader, writer, start, stop):
    """The assistant stores nothing, and attends through its own backend's table.

    The fault: in that table, the reader has the writer's slots at these positions.
    """
    backend = _module("srt.layers.attention.triton_backend").TritonAttnBackend
    forward_decode = backend.forward_decode
    left = []

    def forward(self, q, k, v, layer, batch, *args, **kwargs):
        if self.is_target:
            return forward_decode(self, q, k, v, layer, batch, *args, **kwargs)
        in_window = (layer.sliding_window_size or -1) > 0
        keys, values = self.token_to_kv_pool.get_kv_buffer(layer.layer_id)
        output = torch.zeros_like(q)
        for row, request in enumerate(gpu_attention.running):
            slots, _, _ = gpu_attention.table_row(self, row, in_window, batch.forward_mode)
            if request == writer and not in_window:
                left[:] = [slots[start:stop].clone()]
            if request == reader and not in_window:
                slots[start:stop] = left[0]
            parts = (part.transpose(0, 1) for part in (q[row, None], keys[slots], values[slots]))
            output[row] = torch.nn.functional.scaled_dot_product_attention(*parts, enable_gqa=True)[:, 0]
        return output.flatten(1)

    backend.forward_decode = forward


def assistant_graphs(sizes):
    """The assistant's real graph runner, with `gpu_attention.graphs`' stand-in for capture and replay."""
    module = _module("srt.speculative.frozen_kv_mtp_cuda_graph_runner")
    module.resolve_decode_backend = gpu_attention.Replays
    module.get_batch_sizes_to_capture = lambda *args, **kwargs: (sizes, [])
    start = Scheduler.__init__

    def started(self, *args, **kwargs):
        start(self, *args, **kwargs)
        worker = self.draft_worker.draft_worker
        worker.cuda_graph_runner = module.FrozenKVMTPCudaGraphRunner(worker)

    Scheduler.__init__ = started


def rejected_state(path):
    """Once, b-draft is given the state after a draft that was rejected. Notes how many tokens it then has."""
    utils = _module("srt.speculative.spec_utils")
    choose = utils._verify_commit_step_indices

    def mistaken(*, batch, accept_index, accept_lens, draft_token_num):
        drafts, tracked = choose(
            batch=batch, accept_index=accept_index, accept_lens=accept_lens, draft_token_num=draft_token_num
        )
        path_taken = accept_index[0, : accept_lens[0]].tolist()
        # In a tree, this is the bug of taking the accepted length for the index of the last accepted draft.
        wrong = len(path_taken) - (batch.spec_info.topk > 1)
        is_rejected = wrong < draft_token_num and wrong not in path_taken
        if batch.reqs[0].rid == "b-draft" and is_rejected and not os.path.exists(path):
            drafts[0] = wrong
            with open(path, "w") as note:
                json.dump(int(batch.seq_lens[0] + accept_lens[0]), note)
        return drafts, tracked

    utils._verify_commit_step_indices = mistaken


def wrong_state_load():
    """b-fault's recurrent state is loaded from the host slot that has a-fault's."""
    host = _module("srt.mem_cache.pool_host.mamba").MambaPoolHost
    controller = _module("srt.mem_cache.hybrid_cache.hybrid_cache_controller").HybridCacheController
    latest = [None]
    left = []
    admit = Scheduler._add_request_to_queue
    alloc = host.alloc
    load = controller.load

    def admitting(self, req, *rest, **options):
        latest[0] = req.rid
        return admit(self, req, *rest, **options)

    def allocating(self, *args):
        slots = alloc(self, *args)
        if latest[0] == "a-fault":
            left.append(slots.clone())
        return slots

    def loading(self, *args, extra_pools=None, **options):
        for transfer in extra_pools if latest[0] == "b-fault" else ():
            if transfer.name == "mamba":
                transfer.host_indices = left[0]
        return load(self, *args, extra_pools=extra_pools, **options)

    Scheduler._add_request_to_queue = admitting
    host.alloc = allocating
    controller.load = loading


def kept_state():
    """In its decode steps, b-state's row names the slot that a-state's recurrent state was left in."""
    left = []
    run_batch = Scheduler.run_batch

    def stale(self, batch, *rest):
        mapping = self.req_to_token_pool.req_index_to_mamba_index_mapping
        request = batch.reqs[0]
        if request.rid == "a-state":
            left[:] = [int(mapping[request.kv.req_pool_idx])]
        if request.rid == "b-state" and batch.forward_mode.is_decode():
            mapping[request.kv.req_pool_idx] = left[0]
        return run_batch(self, batch, *rest)

    Scheduler.run_batch = stale
