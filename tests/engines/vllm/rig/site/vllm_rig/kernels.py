"""Torch in place of compiled operators, and of the Triton kernels that are too slow in the interpreter."""

import dataclasses
import functools
import inspect
import os

import torch
from torch.nn.functional import scaled_dot_product_attention

from vllm_rig.account import around

_operators = torch.library.Library("_C", "FRAGMENT")


def _operator(schema):
    def define(function):
        _operators.define(function.__name__ + schema)
        _operators.impl(function.__name__, function, "CompositeExplicitAutograd")

    return define


@_operator("(int[] nodes) -> ()")
def init_cpu_memory_env(nodes):
    """It binds memory to a NUMA node."""


@_operator("(Tensor(a!) out, Tensor x) -> ()")
def silu_and_mul(out, x):
    """0.29.0 looks it up, and never calls it."""


@_operator("(Tensor(a!) out, Tensor x) -> ()")
def gelu_tanh_and_mul(out, x):
    """Likewise."""


@_operator("(Tensor starts, Tensor positions, Tensor table, Tensor(a!) out, int size) -> ()")
def compute_slot_mapping_kernel_impl(starts, positions, table, out, size):
    rows = torch.repeat_interleave(starts.diff().long())
    positions = positions[: len(rows)]
    out[: len(rows)] = table[rows, positions // size] * size + positions % size


def _store(key, value, key_cache, value_cache, slots, *scales):
    [rows] = torch.where(slots >= 0)
    size = key_cache.shape[1]
    for new, cache in ((key, key_cache), (value, value_cache)):
        cache.view(torch.uint8)[slots[rows] // size, slots[rows] % size] = new[rows].to(cache.dtype).view(torch.uint8)


def _attend(q, k, v, out, cu_seqlens_q, seqused_k, softmax_scale, window_size, block_table, **more):
    """Every key and value comes through the block table."""
    bounds = cu_seqlens_q.tolist()
    size = k.shape[1]
    reach = window_size[0]
    for row, length in enumerate(seqused_k.tolist()):
        own = slice(bounds[row], bounds[row + 1])
        if own.start == own.stop or not length:
            continue
        queried = torch.arange(length - own.stop + own.start, length)[:, None]
        positions = torch.arange(max(0, int(queried[0]) - reach) if reach >= 0 else 0, length)
        visible = (positions <= queried) & ((positions >= queried - reach) | (reach < 0))
        places = block_table[row, positions // size].long(), positions % size
        inputs = q[own], *(cache.view(torch.uint8)[places].view(cache.dtype) for cache in (k, v))
        inputs = [each.transpose(0, 1).float() for each in inputs]
        out[own] = scaled_dot_product_attention(*inputs, visible, scale=softmax_scale, enable_gqa=True).transpose(0, 1)


def _sample_in_torch():
    try:
        from vllm.triton_utils.dispatcher import register_kernels
    except ImportError:  # 0.29.0 keeps the interpreted kernel
        return
    from vllm.v1.worker.gpu.sample import gumbel

    names = list(inspect.signature(gumbel._gumbel_sample_kernel.fn).parameters)

    def pick(*args, **kwargs):
        given = dict(zip(names, args, strict=False)) | kwargs
        given["local_max_ptr"].fill_(float("-inf"))[:, 0] = 0  # the first tile then always wins
        for row, request in enumerate(given["expanded_idx_mapping_ptr"].tolist()):
            scores = given["logits_ptr"][row].float()
            if temperature := float(given["temp_ptr"][request]):
                seed = hash((int(given["seeds_ptr"][request]), int(given["pos_ptr"][row]))) % 2**63
                noise = torch.empty_like(scores).exponential_(generator=torch.Generator().manual_seed(seed))
                scores = scores / (temperature if given["APPLY_TEMPERATURE"] else 1) - noise.log()
            given["local_argmax_ptr"][row, 0] = scores.argmax()

    register_kernels({f"{gumbel.__name__}._gumbel_sample_kernel": pick})


def _tune_interpreter():
    """It checks every sum for overflow, at half its speed. It also rejects integer masks of its own making."""
    from triton.language import int1
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle, interpreter_builder

    interpreter_builder.options = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)

    def boolean(mask):
        return TensorHandle(mask.data.astype(bool), int1)

    @around(InterpreterBuilder, "create_masked_load")
    def load(original, self, pointers, mask, *rest):
        return original(self, pointers, boolean(mask), *rest)

    @around(InterpreterBuilder, "create_masked_store")
    def store(original, self, pointers, value, mask, *rest):
        return original(self, pointers, value, boolean(mask), *rest)


@functools.cache
def install():
    _tune_interpreter()
    _sample_in_torch()
    if os.environ.get("RIG_TRITON_ATTENTION"):
        torch.cuda.get_device_capability = lambda device: (9, 0)
    else:
        from vllm.v1.attention.backends import triton_attn

        triton_attn.unified_attention = _attend
        triton_attn.triton_reshape_and_cache_flash = _store
