"""What a new release has changed, of all that an adapter relies on in a release on which it was tested."""

import ast
import enum
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from kvforensics.engines.releases.declarations import Declarations
from kvforensics.engines.releases.source import Source, members, parameters
from kvforensics.probe.hooks import Hook

# Only to find the files that are worth parsing.
_DEFINITION = re.compile(r"(?:def |class |self\.|^ *)(\w+)(?=\(| ?[:=,])", re.MULTILINE)


class Kind(enum.Enum):
    HOOK_POINT = "Hook points that have changed. The adapter refuses the release, unless the hook is optional"
    GONE = "Modules, classes and functions that the adapter names, and that are gone"
    ATTRIBUTE = "Attributes that are gone, and have the name of one that the adapter reads"
    UNKNOWN_CLASS = "New classes, of a kind of which the adapter accepts only those that it lists"
    IN_NEITHER = "Hook points that neither release has"

    @property
    def may_break_adapter(self) -> bool:
        return self not in (Kind.UNKNOWN_CLASS, Kind.IN_NEITHER)


class Change(NamedTuple):
    kind: Kind
    subject: str
    detail: str


def compare(adapter: Declarations, tested: Source, new: Source) -> list[Change]:
    checks = _hook_points, _named, _attributes, _unknown_classes
    return [
        change for check in checks for change in sorted(set(check(adapter, tested, new)), key=lambda each: each[1:])
    ]


def _paths_of(adapter: Declarations, hook: Hook, tested: Source, new: Source) -> list[str]:
    """A hook with no owner goes on whichever class is in use, so each that has the method and remains counts."""
    if hook.owner:
        return [".".join(filter(None, [adapter.hooked_package, *hook.owner.split(":"), hook.method]))]
    modules = {module for module, text in tested.texts.items() if f"def {hook.method}(" in text}
    paths = (f"{path}.{hook.method}" for path in new.classes if path.rpartition(".")[0] in modules)
    return list(filter(tested.find, paths))


def _fits(hook: Hook, path: str, source: Source) -> bool:
    """As `hooks.changed_hooks` decides it: the first parameter and any trailing ones are free."""
    found = parameters(source.find(path))
    return found is not None and tuple(found[1 : 1 + len(hook.parameters)]) == hook.parameters


def _hook_points(adapter: Declarations, tested: Source, new: Source) -> Iterator[Change]:
    for point in adapter.hook_points:
        variants = [(hook, path) for hook in point for path in _paths_of(adapter, hook, tested, new)]
        if not any(_fits(*variant, source) for source in (tested, new) for variant in variants):
            yield Change(Kind.IN_NEITHER, f"{point[0].owner} {point[0].method}", "")
        for hook, path in variants:
            alternatives = variants if hook.owner else [(hook, path)]
            if _fits(hook, path, tested) and not any(_fits(*variant, new) for variant in alternatives):
                found = parameters(new.find(path))
                expected = ", ".join(hook.parameters)
                detail = "is gone" if found is None else f"takes ({', '.join(found[1:])}), expected ({expected}, ...)"
                yield Change(Kind.HOOK_POINT, path, detail)


def _named(adapter: Declarations, tested: Source, new: Source) -> Iterator[Change]:
    for path in adapter.paths:
        # The search by regular expression spares most of the parsing.
        if path not in new.classes and not new.find(path) and tested.find(path):
            moved = new.paths_by_name.get(path.rpartition(".")[2])
            yield Change(Kind.GONE, path, f"may now be {' or '.join(moved)}" if moved else "")
    for module in adapter.paths & tested.texts.keys() & new.texts.keys():  # as when a front end's function is wrapped
        scope = tested.module(module)
        for name in members(scope.node).keys() & adapter.names.keys() if scope else ():
            if not new.find(f"{module}.{name}"):
                yield Change(Kind.GONE, f"{module}.{name}", f"named at {adapter.names[name]}")
    for name in adapter.names.keys() & tested.paths_by_name.keys() - new.paths_by_name.keys():
        yield Change(Kind.GONE, name, f"named at {adapter.names[name]}")


def _listed_classes(adapter: Declarations, source: Source) -> set[str]:
    return {path for path in source.classes if path in adapter.paths or path.rpartition(".")[2] in adapter.names}


def _classes_in_reach(adapter: Declarations, source: Source) -> set[str]:
    """The names of those that the hooked and listed modules mention. The adapter gets its objects from there."""
    modules = {f"{adapter.hooked_package}.{hook.owner.partition(':')[0]}" for hook, *_ in adapter.hook_points}
    modules |= adapter.paths | {path.rpartition(".")[0] for path in adapter.paths | _listed_classes(adapter, source)}
    words = {word for module in modules for word in re.findall(r"\b[A-Z]\w+", source.texts.get(module, ""))}
    return {name for word in words for path in source.paths_by_name.get(word, ()) for name in source.ancestors(path)}


def _attributes(adapter: Declarations, tested: Source, new: Source) -> Iterator[Change]:
    """The adapter's source does not say of which class an object is, so an attribute is matched by its name."""
    in_reach = _classes_in_reach(adapter, tested)
    for module in {path.rpartition(".")[0] for name in in_reach for path in tested.paths_by_name[name]}:
        if tested.texts[module] == new.texts.get(module):
            continue
        before, after = (Counter(_DEFINITION.findall(source.texts.get(module, ""))) for source in (tested, new))
        suspects = (before - after).keys() & adapter.names.keys() - {"__init__"}
        scope = tested.module(module) if suspects else None
        for owner, node in members(scope.node).items() if scope else ():
            if owner not in in_reach or not isinstance(node, ast.ClassDef):
                continue
            successors = [f"{module}.{owner}", *new.paths_by_name.get(owner, ())]  # it may have moved
            successor = next(filter(None, map(new.find, successors)), None)
            if successor is None:
                if lost := sorted(suspects & members(node).keys()):
                    yield Change(Kind.ATTRIBUTE, f"{module}.{owner}", f"the whole class, with {', '.join(lost)}")
                continue
            for name in suspects & members(node).keys():
                if not new.member(successor, name):
                    yield Change(Kind.ATTRIBUTE, f"{module}.{owner}.{name}", f"see {adapter.names[name]}")


def _unknown_classes(adapter: Declarations, tested: Source, new: Source) -> Iterator[Change]:
    """A kind is a base class of the engine's from which several of the listed classes derive, such as a backend's."""
    listed = _listed_classes(adapter, new)
    kinds = Counter(name for path in listed for name in new.ancestors(path))
    for path in new.classes.keys() - listed:
        if path.rpartition(".")[2] not in tested.paths_by_name:
            bases = [name for name in sorted(new.ancestors(path)) if kinds[name] > 1]
            if bases:
                yield Change(Kind.UNKNOWN_CLASS, path, f"derives from {max(bases, key=kinds.__getitem__)}")
