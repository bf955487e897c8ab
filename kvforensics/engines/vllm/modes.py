"""Settings under which the adapter cannot record. `doctor` imports this too, without an engine."""

from collections.abc import Callable
from typing import Any

SUPPORTED_CONNECTORS = ("ExampleConnector", "NixlConnector", "OffloadingConnector", "SimpleCPUOffloadConnector")
_SWITCHES = {
    "hisparse_config": "sparse attention from host memory",
    "use_replayssm": "recurrent state that is written lazily",
    "enable_elastic_ep": "elastic expert parallelism",
}
_CONTEXT_PARALLEL_SIZES = ("decode_context_parallel_size", "prefill_context_parallel_size")


def unmodelled_modes(setting: Callable[[str], Any]) -> list[str]:
    """Modes whose use of the cache would be mistaken for faults. `setting` returns a falsy value for what is off."""
    modes = [mode for name, mode in _SWITCHES.items() if setting(name)]
    if any(str(setting(name) or 1) != "1" for name in _CONTEXT_PARALLEL_SIZES):
        modes.append("context parallelism")
    if setting("mamba_cache_mode") == "all":
        modes.append("recurrent state kept for every block")
    return modes
