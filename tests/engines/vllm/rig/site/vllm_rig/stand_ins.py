"""What lets vLLM's GPU-only paths run on a CPU. The engine's own classes still decide every slot."""

import contextlib
import ctypes
import dataclasses
import itertools
import sys
import types

import torch
from vllm import _custom_ops
from vllm.forward_context import get_forward_context
from vllm.sampling_params import SamplingParams

from vllm_rig.account import around, note
from vllm_rig.platform import RigPlatform
from vllm_rig.worker import RigWorker


def _in_workers(change):
    @around(RigWorker, "init_device")
    def init_device(original, self):
        change()
        original(self)


def latent_attention():
    from vllm.v1.attention.backends.mla import triton_mla

    def store(latents, ropes, cache, slots, **scales):
        [rows] = torch.where(slots >= 0)
        size = cache.shape[1]
        cache[slots[rows] // size, slots[rows] % size] = torch.cat([latents[rows], ropes[rows]], -1)

    def decode(queries, cache, latents, out, sums, table, lengths, logits, splits, scale, size, **more):
        for row, length in enumerate(lengths.tolist()):
            positions = torch.arange(length)
            keys = cache[table[row, positions // size].long(), positions % size, 0]
            out[row] = (queries[row] @ keys.T * scale).softmax(-1) @ keys[:, : out.shape[-1]]

    _custom_ops.concat_and_cache_mla = store
    triton_mla.decode_attention_fwd = decode


def convolutions():
    """The GPU's path. Unlike the CPU's, it saves checkpoints within a prefill."""
    from vllm.model_executor.layers.mamba import short_conv
    from vllm.model_executor.layers.mamba.short_conv import ShortConv

    def update(inputs, states, weights, bias, activation, conv_state_indices):
        window = torch.cat([states[conv_state_indices.flatten()], inputs[..., None]], -1)
        states[conv_state_indices.flatten()] = window[..., 1:]
        return (window * weights).sum(-1)

    short_conv.causal_conv1d_update = update
    _custom_ops.causal_conv1d_weight_pack = lambda weights: weights[:, None]
    ShortConv.get_cache_checkpoint_alignment = lambda self: 1

    def forward(self, hidden_states, output):
        if getattr((get_forward_context().attn_metadata or {}).get(self.prefix), "checkpoint", None):
            note("checkpoint")
        self.forward_cuda(hidden_states, output)

    ShortConv.forward_native = forward


def delta_nets():
    """A running sum in place of the delta rule. As in the kernels, only a prefill asks whether there is a state."""
    from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
    from vllm.model_executor.models.qwen3_next import Qwen3NextForCausalLM

    def forward(self, inputs):
        given = (get_forward_context().attn_metadata or {}).get(self.prefix)
        outputs = torch.zeros_like(inputs)
        if given is None:  # a profile run
            return outputs
        bounds = given.non_spec_query_start_loc.tolist()
        for row, slot in enumerate(given.non_spec_state_indices_tensor.tolist()):
            state = self.kv_cache[1][slot].view(-1)[: inputs.shape[1]]
            own = slice(bounds[row], bounds[row + 1])
            continues = row < given.num_decodes or given.has_initial_state[row]
            outputs[own] = inputs[own].cumsum(0) + (state if continues else 0)
            state.copy_(outputs[own][-1])
        return outputs

    QwenGatedDeltaNetAttention.forward_cpu = forward
    Qwen3NextForCausalLM.set_moe_parameters = lambda self: None  # the tiny model has no experts
    _custom_ops.causal_conv1d_weight_pack = lambda weights: weights[:, None]


def small_kernel_pages():
    from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend

    TritonAttentionBackend.get_supported_kernel_block_sizes = staticmethod(lambda *spec: [16])


def unknown_backend():
    from vllm_rig.platform import RigPlatform

    RigPlatform.get_attn_backend_cls = classmethod(lambda *args, **kwargs: "vllm_rig.shuffled.ShuffledBackend")


def padding():
    """Rounds each batch up, as for a CUDA graph."""

    def change():
        from vllm.v1.worker.gpu import model_runner

        @around(model_runner, "dispatch_cg_and_sync_dp")
        def dispatch(original, manager, requests, tokens, *args, **kwargs):
            batch, *more = original(manager, requests, tokens, *args, **kwargs)
            if tokens == requests and tokens % 4:
                note("padding")
                batch = dataclasses.replace(batch, num_tokens=tokens + -tokens % 4, num_reqs=tokens + -tokens % 4)
            return batch, *more

    _in_workers(change)


def warm_up():
    """The GPU worker's own, which runs made-up requests through real blocks."""

    @around(RigWorker, "compile_or_warm_up_model")
    def warm(original, self):
        from vllm.v1.worker.gpu.warmup import warmup_kernels

        # Some of the sampler's kernels fail in the interpreter.
        SamplingParams.for_sampler_warmup = staticmethod(lambda *args, **kwargs: SamplingParams(temperature=0))
        warmup_kernels(self.model_runner, self.execute_model, self.sample_tokens)
        if any(cache.any() for cache in self.model_runner.kv_caches):
            note("warm-up")
        return original(self)


def dummy_runs():
    """As a data-parallel replica makes while the others work."""
    steps = itertools.count()

    @around(RigWorker, "execute_model")
    def execute_model(original, self, output):
        if next(steps) % 5 == 4:
            self.execute_dummy_batch()
            note("dummy run")
        return original(self, output)


def sleep_mode():
    """The GPU worker's sleep. The cache is then garbage, and touching it ends the process as a device's fault would."""
    from vllm.v1.worker.gpu_worker import Worker

    def protect(worker, access):
        storage = worker.model_runner.kv_caches[0].untyped_storage()
        start = -(-storage.data_ptr() // 4096) * 4096
        stop = (storage.data_ptr() + storage.nbytes()) // 4096 * 4096
        ctypes.memset(start, 0x3C, 0 if access else stop - start)
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), access) == 0
        note("wake" if access else "sleep")

    RigPlatform.is_sleep_mode_available = lambda self: True
    RigWorker.sleep_mode_backend = property(lambda self: types.SimpleNamespace(suspend=lambda *kept: protect(self, 0)))
    RigWorker.sleep = lambda self, level=1: Worker.sleep(self, level)
    RigWorker.wake_up = lambda self, tags=None: protect(self, 3)
    _in_workers(lambda: setattr(torch.accelerator, "get_memory_info", lambda: (1, 1)))


class _Later:
    """An event or a stream. It is done when it has been asked three times."""

    def __init__(self, *args, **kwargs):
        self._asked = 0

    def query(self):
        self._asked += 1
        return self._asked >= 3

    def __getattr__(self, name):
        return lambda *args, **kwargs: 1


def _copy(origins, targets, sizes, **order):
    for each in zip(targets.tolist(), origins.tolist(), sizes.tolist(), strict=True):
        ctypes.memmove(*each)


_STREAMS = {"Stream": _Later, "current_stream": _Later, "stream": lambda stream: contextlib.nullcontext()}


def _offloading_runtime():
    """From 0.36.0 on, a platform registers how it copies."""
    from vllm.platforms import current_platform
    from vllm.v1.kv_offload.cpu.engines import torch as engines
    from vllm.v1.kv_offload.cpu.platforms import base, factory

    device = types.SimpleNamespace(**_STREAMS)

    class Runtime(base.DeviceRuntime):
        capabilities = base.RuntimeCapabilities(cpu_offload=True)

        def create_copy_engine(self, *, device_to_cpu, **_):
            return engines.TorchCopyEngine(engines.TorchEngineConfig(device, _copy), device_to_cpu=device_to_cpu)

    factory.DeviceRuntimeFactory._registry[current_platform._enum] = lambda: Runtime
    engines.torch = types.SimpleNamespace(**vars(torch) | {"Event": _Later, "accelerator": device})


def _offloading_worker():
    """Its class, once it can copy on a CPU."""
    from vllm.v1.kv_offload.cpu import spec

    worker = sys.modules[spec.CPUOffloadingWorker.__module__]
    if hasattr(spec, "get_device_runtime"):
        _offloading_runtime()
    else:
        worker.current_platform = types.SimpleNamespace(**_STREAMS, is_xpu=lambda: False)
        worker._select_swap_blocks_fn = lambda *args: _copy
        spec.CPUOffloadingSpec.get_worker = spec.CPUOffloadingSpec.create_worker
        worker.torch = types.SimpleNamespace(**vars(torch) | {"Event": _Later})
    return worker.CPUOffloadingWorker


def offloading(swapped_loads=False, failed_loads=False):
    """The real handlers work out each address; memmove copies. Loads may have their first two blocks swapped."""

    def change():
        worker = _offloading_worker()
        failed = set()

        @around(worker, "submit_load")
        def submit_load(original, self, job, host, *args, **kwargs):
            failed.update([job] * failed_loads)
            if swapped_loads:
                host = type(host)(host.block_ids[[1, 0, *range(2, len(host.block_ids))]].tolist())
            return original(self, job, host, *args, **kwargs)

        @around(worker, "get_finished")
        def get_finished(original, self):
            return [dataclasses.replace(each, success=each.job_id not in failed) for each in original(self)]

    _in_workers(change)


def simple_offloading():
    def change():
        from vllm.v1.simple_kv_offload import worker

        class Backend:
            def init(self, device, host, *streams):
                self._caches = list(zip(device.values(), host.values(), strict=True))

            def launch_copy(self, origins, targets, is_store, event_idx, events_list, wait_event=None):
                for pair in self._caches:
                    pair[is_store][targets] = pair[not is_store][origins]
                events_list.append((event_idx, _Later()))

            def shutdown(self):
                """It has no thread."""

        worker.DmaCopyBackend = Backend
        torch.cuda.Stream.priority_range = lambda: (0, 0)

    _in_workers(change)


def late_device():
    """Results reach the recorder some polls late, as from a GPU."""
    from kvforensics.probe.device import d2h_queue

    d2h_queue.start_copy = lambda tensors: ([each.clone() for each in tensors], _Later() if tensors else None)
