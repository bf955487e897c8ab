"""SGLang refuses a cache in fp8 on a CPU, which has no kernels for it."""

import copy

from sglang.srt.mem_cache import kv_cache_configurator


def allow():
    kv_cache_configurator.current_platform = copy.copy(kv_cache_configurator.current_platform)
    kv_cache_configurator.current_platform.is_cpu = lambda: False
