"""What the adapter cannot watch, as far as vLLM's settings tell. `doctor` reads this too, without an engine."""

from collections.abc import Callable
from typing import Any

READ_CONNECTORS = ("ExampleConnector", "NixlConnector", "OffloadingConnector", "SimpleCPUOffloadConnector")
_SWITCHES = {
    "hisparse_config": "sparse attention from host memory",
    "use_replayssm": "recurrent state that is written lazily",
    "enable_elastic_ep": "elastic expert parallelism",
}
_CONTEXT_PARALLEL_SIZES = ("decode_context_parallel_size", "prefill_context_parallel_size")


def unmodelled(setting: Callable[[str], Any]) -> list[str]:
    """Modes in which slots are written or read in ways that we would take for faults. What is off must be falsy."""
    modes = [mode for name, mode in _SWITCHES.items() if setting(name)]
    if any(str(setting(name) or 1) != "1" for name in _CONTEXT_PARALLEL_SIZES):
        modes.append("context parallelism")
    if setting("mamba_cache_mode") == "all":
        modes.append("recurrent state kept for every block")
    return modes
