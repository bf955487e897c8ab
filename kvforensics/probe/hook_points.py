"""The methods that an adapter hooks, and whether the installed release of its engine still has them."""

import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from kvforensics.events.gap_reasons import GapReason
from kvforensics.probe import hooks
from kvforensics.probe.hooks import Hook, HookSession, Watch


def hook_point(owner: str, names: str, watch: Watch | None, *parameters: str) -> list[Hook]:
    """A method, under each name that it has had in some release. `owner` is "module:Class", or "module:"."""
    return [Hook(owner, name, parameters, watch) for name in names.split()]


class HookedRelease(NamedTuple):
    title: str
    version: str
    tested_versions: str
    package: str  # the modules of hook points are relative to this

    def find(self, owner: str) -> Any:
        """The class or module that `owner` names, or None."""
        module_name, _, class_name = owner.partition(":")
        try:
            module = importlib.import_module(f"{self.package}.{module_name}")
        except ImportError:
            return None
        return getattr(module, class_name, None) if class_name else module

    def _resolve(self, point: list[Hook]) -> Hook | None:
        """The first variant of the hook point that this release has."""
        owners = {hook.owner: self.find(hook.owner) for hook in point}
        return next((hook for hook in point if not hooks.changed_hooks(owners, [hook], more_allowed=True)), None)

    def refusal(self, points: list[list[Hook]]) -> str | None:
        """Why this release cannot be recorded, if it lacks one of the hook points."""
        for point in points:
            if self._resolve(point) is None:
                return GapReason.RELEASE_UNSUPPORTED.message(
                    engine=self.title,
                    version=self.version,
                    method=point[0].method,
                    tested_versions=self.tested_versions,
                )
        return None

    def attach(self, points: list[list[Hook]], find_session: Callable[[Any], HookSession | None]) -> None:
        """Attach to those of the hook points that this release has."""
        for hook in map(self._resolve, points):
            if hook is None or hook.watch is None:
                continue
            owner = self.find(hook.owner)
            original = getattr(owner, hook.method)
            hooks.attach(owner, hook, find_session)
            if isinstance(owner, ModuleType):  # other modules may have done `from owner import function` already
                for name, module in list(sys.modules.items()):
                    if name.startswith(self.package) and getattr(module, "__dict__", {}).get(hook.method) is original:
                        setattr(module, hook.method, getattr(owner, hook.method))
