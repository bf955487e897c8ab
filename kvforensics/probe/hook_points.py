"""Where an adapter watches its engine, and whether this release of the engine still has those places."""

import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from kvforensics.probe import hooks
from kvforensics.probe.hooks import Hook, HookGenerator, Watcher


def hook_point(owner: str, names: str, watch: Callable[..., HookGenerator] | None, *parameters: str) -> list[Hook]:
    """One hook point, under each name that it has had. `owner` is "module:Class", or "module:" for a function."""
    return [Hook(owner, name, parameters, watch) for name in names.split()]


class EngineRelease(NamedTuple):
    title: str
    version: str
    tested_versions: str
    package: str  # what each owner's module is relative to

    def find(self, owner: str) -> Any:
        module, _, name = owner.partition(":")
        try:
            home = importlib.import_module(f"{self.package}.{module}")
        except ImportError:
            return None
        return getattr(home, name, None) if name else home

    def fitting(self, candidates: list[Hook]) -> Hook | None:
        owners = {hook.owner: self.find(hook.owner) for hook in candidates}
        return next((hook for hook in candidates if not hooks.changed_hooks(owners, [hook], more_allowed=True)), None)

    def refusal(self, points: list[list[Hook]]) -> str | None:
        for candidates in points:
            if self.fitting(candidates) is None:
                changed = f"{candidates[0].method} has changed"
                return f"{self.title} {self.version} is not supported, as {changed}; use {self.tested_versions}"
        return None

    def attach(self, points: list[list[Hook]], find: Callable[[Any], Watcher | None]) -> None:
        """To those of the points that this release has."""
        for hook in filter(None, map(self.fitting, points)):
            if hook.watch is None:
                continue
            owner = self.find(hook.owner)
            original = getattr(owner, hook.method)
            hooks.attach(owner, hook, find)
            if isinstance(owner, ModuleType):
                # Other modules have imported it by name.
                for name, module in list(sys.modules.items()):
                    if name.startswith(self.package) and getattr(module, "__dict__", {}).get(hook.method) is original:
                        setattr(module, hook.method, getattr(owner, hook.method))
