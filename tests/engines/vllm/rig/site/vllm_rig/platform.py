"""The CPU platform, with nothing compiled and with the choices that a GPU would get."""

import os

from vllm.platforms.cpu import CpuPlatform


class RigPlatform(CpuPlatform):
    ray_device_key = "HPU"  # Ray is told that it has some; it would check for GPUs

    @classmethod
    def import_kernels(cls):
        """The wheel has none for a CPU."""

    @classmethod
    def register_triton_kernel_overrides(cls):
        """They are tuned for a compiler, and slow in the interpreter."""

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, *args, **kwargs):
        if attn_selector_config.use_mla:
            return "vllm.v1.attention.backends.mla.triton_mla.TritonMLABackend"
        return "vllm.v1.attention.backends.triton_attn.TritonAttentionBackend"

    @classmethod
    def check_and_update_config(cls, vllm_config):
        parallel = vllm_config.parallel_config
        scheduler = vllm_config.scheduler_config
        cache = vllm_config.cache_config
        if parallel.worker_cls == "auto":
            parallel.worker_cls = "vllm_rig.worker.RigWorker"
        kept = [(parallel, "distributed_executor_backend"), (cache, "enable_prefix_caching")]
        kept += [(scheduler, name) for name in ("async_scheduling", "enable_chunked_prefill", "max_num_batched_tokens")]
        values = [getattr(*each) for each in kept]
        start = os.environ.get("VLLM_WORKER_MULTIPROC_METHOD", "fork")
        super().check_and_update_config(vllm_config)
        for each, value in zip(kept, values, strict=True):
            setattr(*each, value)
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = start
        vllm_config.compilation_config.custom_ops = ["none"]
        vllm_config.kernel_config.enable_jit_warmup = False
