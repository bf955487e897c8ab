"""Runs vLLM's ordinary wheel on a CPU: its real scheduler, block pool, GPU model runners and attention metadata."""

import functools
import importlib
import json
import os


def platform():
    return "vllm_rig.platform.RigPlatform"


@functools.cache
def install():
    """vLLM calls this in each of its processes. RIG_PLANTS names "module.function" and its arguments."""
    for name, arguments in json.loads(os.environ.get("RIG_PLANTS", "{}")).items():
        module, _, function = name.partition(".")
        getattr(importlib.import_module(f"vllm_rig.{module}"), function)(**arguments)
