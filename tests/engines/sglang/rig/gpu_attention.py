"""SGLang's GPU attention backends on a CPU. Their real classes build the tables, and plain torch attends through them.

Under `graphs`, the real graph runner pads each batch and fills its static buffers, and a replay runs the captured
function again on the captured metadata.
"""

import contextlib
import copy
import importlib
from types import SimpleNamespace

import torch
from sglang.srt.layers.attention import attention_registry
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.managers.scheduler import Scheduler

CLASSES = {
    "triton": "triton_backend.TritonAttnBackend",
    "fa3": "flashattention_backend.FlashAttentionBackend",
    "flashinfer": "flashinfer_backend.FlashInferAttnBackend",
    "trtllm_mha": "trtllm_mha_backend.TRTLLMHAAttnBackend",
    "flashinfer_mla": "flashinfer_mla_backend.FlashInferMLAAttnBackend",
    "flashmla": "flashmla_backend.FlashMLABackend",
    "trtllm_mla": "trtllm_mla_backend.TRTLLMMLABackend",
    "dsa": "dsa_backend.DeepseekSparseAttnBackend",
}
METADATA = ("forward_metadata", "forward_decode_metadata")
LOGITS = SimpleNamespace(max_rows=1024, get_logits_buffer=lambda size, rows: torch.zeros(rows, size))
running = []  # the ids of the requests in the step


class Wrapper:
    """Keeps a plan's table where FlashInfer's wrappers do: in the buffers given for a graph, or as it comes."""

    FIRST = 0
    NAMES = ("_paged_kv_indptr_buf", "_paged_kv_indices_buf")

    def __init__(self, *args, use_cuda_graph=False, **buffers):
        self.is_cuda_graph_enabled = use_cuda_graph
        self._custom_mask_buf = buffers.get("custom_mask_buf")
        self._cached_module = SimpleNamespace(plan=lambda *args: None)
        self._float_workspace_buffer = None
        self._int_workspace_buffer = None
        self._pin_memory_int_workspace_buffer = None
        for name, part in zip(self.NAMES, ("kv_indptr", "kv_indices"), strict=True):
            setattr(self, name, next((value for key, value in buffers.items() if part in key), None))

    def plan(self, *args, **kwargs):
        for name, values in zip(self.NAMES, args[self.FIRST :], strict=False):
            if self.is_cuda_graph_enabled:
                getattr(self, name)[: len(values)] = values
            else:
                setattr(self, name, values)

    begin_forward = plan


class PrefillWrapper(Wrapper):
    FIRST = 1


class LatentWrapper(PrefillWrapper):
    NAMES = ("_kv_indptr_buf", "_kv_indices_buf")


def latent_schedule(cache_seqlens, *args, **kwargs):
    return torch.zeros(1, 8).int(), torch.zeros(len(cache_seqlens) + 1).int()


LIBRARY = {
    "BatchDecodeWithPagedKVCacheWrapper": Wrapper,
    "BatchPrefillWithPagedKVCacheWrapper": PrefillWrapper,
    "BatchPrefillWithRaggedKVCacheWrapper": PrefillWrapper,
    "BatchMLAPagedAttentionWrapper": LatentWrapper,
    "_multi_ctas_kv_counter_bytes": lambda *args: 8,
    "_jit_fixup_module": lambda *args: None,
    "fast_decode_plan": lambda *args, **kwargs: None,
    "get_mla_metadata": latent_schedule,
}


def table_row(backend, row, window, mode):
    """A view of the entries that the kernel has for one row of the batch, their page size, and how many slots count.

    The count is None where it is the request's length. Packed tables may leave out the step's own tokens.
    """
    decoding = mode.is_decode() or mode.is_target_verify()
    metadata = getattr(backend, METADATA[decoding], backend.forward_metadata)
    if hasattr(backend, METADATA[1]) and not decoding:
        return None
    if hasattr(metadata, "real_page_table"):
        row *= backend.speculative_num_draft_tokens if mode.is_target_verify() else 1
        if metadata.page_table_1 is None:
            return metadata.real_page_table[row], metadata.page_size, None
        return metadata.page_table_1[row], 1, None
    for name in ("swa_page_table" if window else "page_table", "block_kv_indices"):
        if hasattr(metadata, name):
            table = getattr(metadata, name)  # a kernel goes by its stride, not its width
            return table[row].as_strided((table.stride(0),), (1,)), backend.page_size, None
    if hasattr(metadata, "kv_indices"):
        rail = next(iter(metadata.windows.values())) if window and hasattr(metadata, "windows") else metadata
        bounds, slots = (
            getattr(rail, f"window_{name}" if window and rail is metadata else name)
            for name in ("kv_indptr", "kv_indices")
        )
    else:
        wrappers = next(value for name, value in vars(metadata).items() if "wrapper" in name)
        wrapper = wrappers[0 if window else -1] if isinstance(wrappers, list) else wrappers
        if isinstance(wrapper, LatentWrapper) and getattr(metadata, "use_ragged", False):
            return None
        bounds, slots = (getattr(wrapper, name) for name in wrapper.NAMES)
    return slots[bounds[row] : bounds[row + 1]], 1, int(bounds[row + 1] - bounds[row])


def drafts_seen(batch, row, width):
    """Which of a request's drafts each draft attends to."""
    mask = getattr(batch.spec_info, "custom_mask", None)
    if mask is None or getattr(batch.spec_info, "topk", None) == 1 or row >= len(running):
        return torch.ones(width, width).tril().bool()
    if len(mask) == batch.batch_size * width**2:
        return mask.view(-1, width, width)[row]
    ends = ((batch.seq_lens + width) * width).cumsum(0)
    return mask[ends[row] - (batch.seq_lens[row] + width) * width : ends[row]].view(width, -1)[:, -width:]


def unpacked(keys, values):
    if keys.shape[-1] != 656:
        return keys.float(), values.float()
    return torch.cat([keys[..., :512].float(), keys[..., -128:].view(torch.bfloat16).float()], -1), keys[
        ..., :512
    ].float()


def attend(backend, batch, layer, writes, query, output, keys, values):
    mode = batch.forward_mode
    reach = layer.sliding_window_size or -1
    window = reach > 0
    output[:] = 0
    counts = [1] * len(query) if mode.is_decode() else batch.extend_seq_lens
    if mode.is_target_verify():
        counts = [batch.spec_info.draft_token_num] * batch.batch_size
    stop = 0
    for row, count in enumerate(map(int, counts)):
        start = stop
        stop = stop + count
        if not writes[start:stop].any():
            continue
        own = writes[start:stop].long()
        found = table_row(backend, row, window, mode)
        length = int(batch.positions[start]) + count
        entries, page, listed = found or (backend.req_to_token_pool.req_to_token[batch.req_pool_indices[row]], 1, None)
        slots = (entries[:, None] * page + torch.arange(page)).flatten()[: length if listed is None else listed].long()
        if not torch.equal(slots[-count:], own):
            slots = torch.cat([slots, own])
        distances = torch.arange(len(slots) - count, len(slots))[:, None] - torch.arange(len(slots))
        seen = (distances >= 0) & (distances <= (reach if window else len(slots)))
        if mode.is_target_verify():
            seen[:, -count:] = drafts_seen(batch, row, count)
        parts = (part.transpose(0, 1) for part in (query[start:stop], *unpacked(keys[slots], values[slots])))
        mixed = torch.nn.functional.scaled_dot_product_attention(*parts, seen, scale=layer.scaling, enable_gqa=True)
        output[start:stop] = mixed.transpose(0, 1)


def make_stale(backend, mode, stale, left):
    """In decode steps, the backend's copy of the reader's first 64 entries is the writer's."""
    for row, request in enumerate(running if stale and (mode.is_decode() or mode.is_target_verify()) else ()):
        entries, page, _ = table_row(backend, row, False, mode)
        if request.startswith(stale[1]):
            left[:] = [entries[: 64 // page].clone()]
        elif request.startswith(stale[0]):
            entries[: 64 // page] = left[0]


def with_plain_kernels(name, stale):
    module, _, class_name = CLASSES[name].partition(".")
    owner = getattr(importlib.import_module(f"sglang.srt.layers.attention.{module}"), class_name)
    start = owner.__init__
    left = []

    def started(self, runner, *args, **kwargs):
        start(self, runner, *args, **kwargs)
        self._get_scheduler_metadata = None  # compiled, and only a hint to the kernel
        self.plain = TorchNativeAttnBackend(runner)
        self.is_target = not runner.is_draft_worker

    def forward(self, q, k, v, layer, batch, save_kv_cache=True, **options):
        """The native backend stores the KV, and finds the layer's buffers."""
        make_stale(self, batch.forward_mode, self.is_target and stale, left)
        self.plain.swa_out_cache_loc = getattr(self.forward_metadata, "swa_out_cache_loc", None)
        writes = self.plain.swa_out_cache_loc if (layer.sliding_window_size or -1) > 0 else batch.out_cache_loc
        self.plain._run_sdpa_forward_decode = lambda *args, **kwargs: attend(self, batch, layer, writes, *args[:4])
        return self.plain.forward_decode(q, k, v, layer, batch, save_kv_cache)

    owner.__init__ = started
    owner.forward_decode = forward
    owner.forward_extend = forward
    owner.get_num_kv_splits = lambda *args: None
    owner._build_topk_v2_plan = lambda *args: None
    owner.get_cpu_graph_seq_len_fill_value = owner.get_cuda_graph_seq_len_fill_value
    owner._call_get_mla_metadata = staticmethod(latent_schedule)
    return owner


def backend(name="triton", stale=None):
    """Start the server with `--attention-backend triton`, which the rest of the engine accepts on a CPU."""
    if name != "triton":
        pretend_libraries()
        with_plain_kernels("triton", None)
    owner = with_plain_kernels(name, stale)
    usual = attention_registry.ATTENTION_BACKENDS["triton"]
    attention_registry.ATTENTION_BACKENDS["triton"] = lambda runner: (usual if runner.is_draft_worker else owner)(
        runner
    )
    run_batch = Scheduler.run_batch

    def noted(self, batch, *rest):
        running[:] = [request.rid for request in batch.reqs]
        return run_batch(self, batch, *rest)

    Scheduler.run_batch = noted


def unknown_backend():
    """A model's own subclass."""
    usual = attention_registry.ATTENTION_BACKENDS["torch_native"]

    def create(runner):
        created = usual(runner)
        created.__class__ = type("OwnBackend", (type(created),), {})
        return created

    attention_registry.ATTENTION_BACKENDS["torch_native"] = create


def hidden_prefill_tables():
    """Like a full prefill graph, a prefill step leaves the backend's metadata as it was."""
    from sglang.srt.model_executor.model_runner import ModelRunner

    forward = ModelRunner._forward_raw

    def hiding(self, batch, *rest):
        before = self.attn_backend.forward_metadata
        result = forward(self, batch, *rest)
        if before is not None and not batch.forward_mode.is_decode():
            self.attn_backend.forward_metadata = before
        return result

    ModelRunner._forward_raw = hiding


def pretend_libraries():
    def on_cpu(make):
        def made(*args, pin_memory=False, **options):
            return make(*args, **options | ({"device": "cpu"} if options.get("device") == "cuda" else {}))

        return made

    for name in ("empty", "zeros", "ones", "full", "arange", "tensor"):
        setattr(torch, name, on_cpu(getattr(torch, name)))
    torch.cuda.get_device_capability = lambda *args: (9, 0)
    torch.cuda.get_device_properties = lambda *args: SimpleNamespace(multi_processor_count=1)
    importlib.import_module("sgl_kernel.flash_mla").get_mla_metadata = latent_schedule
    importlib.import_module("sglang.srt.layers.attention.dsa_backend").seqlens_expand_triton = (
        lambda counts, lengths, total, width: (lengths[:, None] + torch.arange(1 - width, 1)).flatten().int()
    )
    for name in ("flashinfer_backend", "flashinfer_mla_backend", "flashmla_backend", "trtllm_mla_backend"):
        vars(importlib.import_module(f"sglang.srt.layers.attention.{name}")).update(LIBRARY)


class Replays:
    """In place of CUDA's graphs. Like them, a replay uses what was there at the capture, and changes no attribute."""

    supports_shared_read_events = False
    cache_loc_dtype = torch.int64

    def __init__(self, runner):
        whole = runner.attn_backend
        self._backends = getattr(whole, "attn_backend_list", None) or [whole]
        self._captured = {}

    def _metadata(self):
        return [
            (each, name, getattr(each, name)) for each in self._backends for name in METADATA if hasattr(each, name)
        ]

    def capture_one(self, key, forward, **options):
        self._captured[key] = forward, [(each, name, copy.copy(value)) for each, name, value in self._metadata()]

    def replay(self, key, *args, **options):
        (forward, captured) = self._captured[key]
        current = self._metadata()
        for each in captured:
            setattr(*each)
        try:
            return forward()
        finally:
            for each in current:
                setattr(*each)

    def can_run(self, batch, key):
        return key in self._captured

    def __getattr__(self, name):
        if name.endswith("_session"):
            return lambda *args: contextlib.nullcontext()
        raise AttributeError(name)

    def prepare_replay(self, batch):
        return False


def graphs(sizes):
    from sglang.srt.model_executor.forward_batch_info import ForwardMode
    from sglang.srt.model_executor.runner import decode_cuda_graph_runner as module

    def capture(self):
        self._metadata_glue = None
        for size in reversed(sizes):
            self.capture_one_shape(size, self.model_runner.model.forward)

    module.resolve_decode_backend = Replays
    module.DecodeCudaGraphRunner.capture = capture
    torch.cpu.is_current_stream_capturing = lambda: False
    module.get_batch_sizes_to_capture = lambda *args, **kwargs: (sizes, [])
    ForwardMode.is_cpu_graph = ForwardMode.is_cuda_graph
    start = Scheduler.__init__

    def started(self, *args, **kwargs):
        start(self, *args, **kwargs)
        runner = self.tp_worker.model_runner
        runner.graph_shared_output = LOGITS
        runner.decode_cuda_graph_runner = module.DecodeCudaGraphRunner(runner)

    Scheduler.__init__ = started


def prefill_graphs(sizes):
    """The real prefill graph runner, with breakable graphs. A replay runs the layers on its padded static buffers."""
    from sglang.srt.layers import radix_attention
    from sglang.srt.model_executor.runner.prefill_cuda_graph_runner import PrefillCudaGraphRunner
    from sglang.srt.model_executor.runner_backend.breakable_cuda_graph_backend import BreakableCudaGraphBackend
    from sglang.srt.runtime_context import get_exec

    def prepare(self, runner, **options):
        self.layers = runner.model_runner.model.model.forward

    def replay(self, key, batch, **options):
        # The 0.5 line otherwise attends through an operator that is registered only for CUDA.
        with getattr(radix_attention, "force_eager_attention", contextlib.nullcontext)():
            return self.layers(batch.input_ids, batch.positions, batch)

    BreakableCudaGraphBackend.__init__ = prepare
    BreakableCudaGraphBackend.replay = replay
    BreakableCudaGraphBackend.replay_session = lambda self: contextlib.nullcontext()
    PrefillCudaGraphRunner.capture = lambda self: None
    start = Scheduler.__init__

    def started(self, *args, **kwargs):
        start(self, *args, **kwargs)
        config = get_exec().graph.cuda_graph_config.prefill
        config.backend = "breakable"
        config.bs = sizes
        runner = self.tp_worker.model_runner
        runner.graph_shared_output = LOGITS
        attentions = [layer.self_attn for layer in runner.model.model.layers]
        runner.attention_layers = [getattr(each, "attn_mqa", None) or each.attn for each in attentions]
        for name in ("mha_companion_layers", "moe_layers", "moe_fusions"):
            setattr(runner, name, [None] * len(runner.attention_layers))
        runner.prefill_cuda_graph_runner = PrefillCudaGraphRunner(runner)

    Scheduler.__init__ = started


def even_padding():
    """Data-parallel ranks pad to the longest batch, as they do for prefill graphs. A decode then runs as a prefill."""
    from sglang.srt.layers.dp_attention import DpPaddingMode
    from sglang.srt.model_executor.runner.eager_runner import EagerRunner

    DpPaddingMode.get_dp_padding_mode = classmethod(lambda modes, *args, **kwargs: modes.MAX_LEN)
    execute = EagerRunner.execute

    def noting(self, batch, *args, **kwargs):
        if batch._original_forward_mode is not None and batch._original_forward_mode.is_decode():
            print("a decode step ran as a prefill", flush=True)
        return execute(self, batch, *args, **kwargs)

    EagerRunner.execute = noting
