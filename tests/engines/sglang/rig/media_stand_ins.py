"""What lets a model that takes images start on a CPU."""

import pkgutil
import types

import torch
from sglang.srt.managers import multimodal_processor

_NAMED_ON_IMPORT = (
    "fused_sigmoid_mul_cpu",
    "fused_qk_gemma_rmsnorm_cpu",
    "fused_qk_gemma_rmsnorm_with_gate_cpu",
    "fused_qkvzba_split_reshape_cat_contiguous_cpu",
)


def processor(name):
    """Import one multimodal processor. SGLang imports them all, and each imports its models."""
    for operation in _NAMED_ON_IMPORT:
        if not hasattr(torch.ops.sgl_kernel, operation):
            setattr(torch.ops.sgl_kernel, operation, None)
    multimodal_processor.pkgutil = types.SimpleNamespace(
        iter_modules=lambda *where: [each for each in pkgutil.iter_modules(*where) if each.name.endswith(f".{name}")]
    )
