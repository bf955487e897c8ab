"""All that an adapter hooks and reads, taken from its own modules, so that there is no second list to keep up."""

import ast
import importlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

from kvforensics.probe.hook_points import HookedRelease
from kvforensics.probe.hooks import Hook

_ENGINES_FOLDER = Path(__file__).parent.parent
_TRIGGERS = _ENGINES_FOLDER / "inject/sitecustomize.py"  # names the modules whose import installs an adapter


@dataclass
class Declarations:
    hooked_package: str = ""
    hook_points: set[tuple[Hook, ...]] = field(default_factory=set)
    paths: set[str] = field(default_factory=set)  # the engine's modules, classes and functions that it names in full
    names: dict[str, str] = field(default_factory=dict)  # attributes, settings and classes, each with a place of use


def declarations_of(engine: str) -> Declarations:
    found = Declarations()
    files = sorted((_ENGINES_FOLDER / engine).glob("*.py"))
    stand_ins = {engine: mock.Mock()}
    for file in files:
        tree = ast.parse(file.read_text())
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.module and node.module.split(".")[0] == engine:
                stand_ins[node.module] = mock.Mock(__version__="0")
                found.paths.update(f"{node.module}.{alias.name}" for alias in node.names)
        for name, line in _names_used(tree):
            found.names.setdefault(name, f"{file.name}:{line}")

    values: list[object] = [
        node.value for node in ast.walk(ast.parse(_TRIGGERS.read_text())) if isinstance(node, ast.Constant)
    ]
    # Its lists are built at import. Blank modules stand in for the engine's meanwhile.
    with mock.patch.dict(sys.modules, stand_ins):
        for file in files:
            module = importlib.import_module(f"kvforensics.engines.{engine}.{file.stem}")
            values += (value for name, value in vars(module).items() if not name.startswith("__"))
    for value in values:
        _collect(found, engine, value)
    return found


def _names_used(tree: ast.Module) -> Iterator[tuple[str, int]]:
    """Attributes of anything but `self` and imported names, and strings that could be a name, as `getattr` gets."""
    own = {"self", *(node.asname or node.name for node in ast.walk(tree) if isinstance(node, ast.alias))}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and not (isinstance(node.value, ast.Name) and node.value.id in own):
            yield node.attr, node.lineno
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value.isidentifier():
            yield node.value, node.lineno


def _collect(found: Declarations, engine: str, value: object) -> None:
    if isinstance(value, HookedRelease):
        found.hooked_package = value.package
    elif isinstance(value, Hook):
        found.hook_points.add((value,))
    elif isinstance(value, list) and value and all(isinstance(item, Hook) for item in value):
        found.hook_points.add(tuple(value))
    elif isinstance(value, str):
        if value.startswith(f"{engine}.") and all(map(str.isidentifier, value.split("."))):
            found.paths.add(value)
    elif isinstance(value, dict):
        _collect(found, engine, list(value.items()))
    elif isinstance(value, list | tuple | set | frozenset):
        for item in value:
            _collect(found, engine, item)
