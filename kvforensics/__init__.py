"""Find, attribute and explain KV-cache leaks in LLM serving.

Names load on first use: an engine's process imports this package without having our dependencies.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvforensics.analysis.capture import Capture, open
    from kvforensics.analysis.scope import scope
    from kvforensics.analysis.trigger import trigger
    from kvforensics.errors import BadInput
    from kvforensics.plots.timeline import timeline
    from kvforensics.recorder import Recorder
    from kvforensics.report.tenant import export_tenant

__version__ = "0.1.0"
__all__ = ["BadInput", "Capture", "Recorder", "export_tenant", "open", "scope", "timeline", "trigger"]

_HOMES = {
    "BadInput": "errors",
    "Capture": "analysis.capture",
    "Recorder": "recorder",
    "export_tenant": "report.tenant",
    "open": "analysis.capture",
    "scope": "analysis.scope",
    "timeline": "plots.timeline",
    "trigger": "analysis.trigger",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'kvforensics' has no attribute {name!r}")
    return getattr(import_module(f"kvforensics.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
