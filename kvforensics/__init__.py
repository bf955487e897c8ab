"""Find, attribute and explain KV-cache leaks in LLM serving.

Names load on first use: an engine's process imports this package without having our dependencies.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvforensics.analysis.api import compare, export_redacted, scope, trigger
    from kvforensics.analysis.capture import Capture, open
    from kvforensics.errors import BadInput
    from kvforensics.no_capture.view import first_hour
    from kvforensics.plots.comparison import plot_comparison
    from kvforensics.plots.context import plot_context
    from kvforensics.plots.explore import explore
    from kvforensics.plots.health import plot_health
    from kvforensics.plots.kv import plot_kv
    from kvforensics.plots.lineage import plot_lineage
    from kvforensics.plots.slot import plot_slot
    from kvforensics.plots.tenants import plot_tenants
    from kvforensics.plots.timeline import timeline
    from kvforensics.recorder import Recorder
    from kvforensics.report.case_folder import open_case
    from kvforensics.report.letter_folder import export_letters
    from kvforensics.report.postmortem import postmortem
    from kvforensics.report.tenant_letter import export_tenant
    from kvforensics.store.manifest import verify

__version__ = "0.1.0"
__all__ = [
    "BadInput",
    "Capture",
    "Recorder",
    "compare",
    "explore",
    "export_letters",
    "export_redacted",
    "export_tenant",
    "first_hour",
    "open",
    "open_case",
    "plot_comparison",
    "plot_context",
    "plot_health",
    "plot_kv",
    "plot_lineage",
    "plot_slot",
    "plot_tenants",
    "postmortem",
    "scope",
    "timeline",
    "trigger",
    "verify",
]

_HOMES = {
    "BadInput": "errors",
    "Capture": "analysis.capture",
    "Recorder": "recorder",
    "compare": "analysis.api",
    "explore": "plots.explore",
    "export_letters": "report.letter_folder",
    "export_redacted": "analysis.api",
    "export_tenant": "report.tenant_letter",
    "first_hour": "no_capture.view",
    "open": "analysis.capture",
    "open_case": "report.case_folder",
    "plot_comparison": "plots.comparison",
    "plot_context": "plots.context",
    "plot_health": "plots.health",
    "plot_kv": "plots.kv",
    "plot_lineage": "plots.lineage",
    "plot_slot": "plots.slot",
    "plot_tenants": "plots.tenants",
    "postmortem": "report.postmortem",
    "scope": "analysis.api",
    "timeline": "plots.timeline",
    "trigger": "analysis.api",
    "verify": "store.manifest",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'kvforensics' has no attribute {name!r}")
    return getattr(import_module(f"kvforensics.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
