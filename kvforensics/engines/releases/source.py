"""One release's Python source, from a folder or a wheel. A file is parsed only when it is asked about."""

import ast
import functools
import importlib.util
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from kvforensics.errors import BadInput

_CLASS = re.compile(r"^ *class (\w+)(?:\[[^\]]*\])?(?:\(([^)]*)\))?:", re.MULTILINE)
_NO_ENGINE = re.compile(r"/(multimodal_gen|test|third_party)/")  # these reuse the names of the engine's classes
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class Definition(NamedTuple):
    module: str
    node: ast.AST  # a module, class, function or assignment


class Source:
    def __init__(self, path: Path, engines: tuple[str, ...]) -> None:
        """`path` is a wheel, or the folder that has the engine's package in it."""
        for engine in engines:
            if files := dict(_python_files(path, engine)):
                break
        else:
            raise BadInput(
                f"{path} has no package {' or '.join(engines)}; give a wheel, or the folder above the package"
            )
        self.engine = engine
        self.texts = {_module_name(file): text for file, text in files.items() if not _NO_ENGINE.search(file)}
        self._packages = {_module_name(file) for file in files if file.endswith("/__init__.py")}
        self._trees: dict[str, ast.Module] = {}

    @functools.cached_property
    def classes(self) -> dict[str, list[str]]:
        """The names of each class's bases, by its path."""
        return {
            f"{module}.{name}": re.findall(r"(\w+) *(?:,|$)", re.sub(r"\[.*?\]+|#[^\n]*", "", bases).strip())
            for module, text in self.texts.items()
            for name, bases in _CLASS.findall(text)
        }

    @functools.cached_property
    def paths_by_name(self) -> dict[str, list[str]]:
        paths = defaultdict(list)
        for path in self.classes:
            paths[path.rpartition(".")[2]].append(path)
        return dict(paths)

    def ancestors(self, path: str) -> set[str]:
        """The names of the engine's classes that this one derives from, and its own."""
        names = {path.rpartition(".")[2]}
        pending = list(self.classes[path])
        while pending:
            name = pending.pop()
            if name in self.paths_by_name and name not in names:
                names.add(name)
                pending += (base for each in self.paths_by_name[name] for base in self.classes[each])
        return names

    def module(self, name: str) -> Definition | None:
        if name not in self.texts:
            return None
        if name not in self._trees:
            try:
                self._trees[name] = ast.parse(self.texts[name])
            except SyntaxError as error:
                raise BadInput(f"{name} cannot be parsed ({error.msg}); run this with a newer Python") from None
        return Definition(name, self._trees[name])

    def find(self, path: str, seen: frozenset[str] = frozenset()) -> Definition | None:
        """What a dotted path names, after imports and inheritance."""
        if path in self.texts or "." not in path or path in seen:
            return self.module(path)
        parent, _, name = path.rpartition(".")
        scope = self.find(parent, seen)
        return scope and self.member(scope, name, seen | {path})

    def member(self, scope: Definition, name: str, seen: frozenset[str] = frozenset()) -> Definition | None:
        if node := members(scope.node).get(name):
            return Definition(scope.module, node)
        if isinstance(scope.node, ast.ClassDef):
            for base in scope.node.bases:
                base_name = ast.unparse(base.value if isinstance(base, ast.Subscript) else base)
                parent = self.find(f"{scope.module}.{base_name}")
                if parent and parent != scope and (found := self.member(parent, name, seen)):
                    return found
        elif isinstance(scope.node, ast.Module):
            for origin in self._origins(scope, name):
                if found := self.find(origin, seen):
                    return found
                if not origin.startswith(self.engine):
                    return Definition(origin, ast.Pass())  # of another package
        return None

    def _origins(self, scope: Definition, name: str) -> Iterator[str]:
        """The paths from which a module may import this name."""
        package = scope.module if scope.module in self._packages else scope.module.rpartition(".")[0]
        imports = _imports(scope.node)
        for relative, original in imports.get(name, []) + imports.get("*", []):
            origin = importlib.util.resolve_name(relative, package)
            if original != "*" or origin in self.texts:
                yield f"{origin}.{name if original == '*' else original}"


@functools.cache
def _imports(module: ast.AST) -> dict[str, list[tuple[str, str]]]:
    """For each name that it imports: from which module, and under which name there."""
    found = defaultdict(list)
    for node in _statements(module):
        if isinstance(node, ast.ImportFrom):
            for alias in node.names:
                found[alias.asname or alias.name].append(("." * node.level + (node.module or ""), alias.name))
    return dict(found)


def _python_files(path: Path, package: str) -> Iterator[tuple[str, str]]:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as wheel:
            for name in wheel.namelist():
                if name.startswith(f"{package}/") and name.endswith(".py"):
                    yield name, wheel.read(name).decode(errors="replace")
    elif path.is_dir():
        for file in (path / package).rglob("*.py"):
            yield file.relative_to(path).as_posix(), file.read_text(errors="replace")


def _module_name(file: str) -> str:
    return file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def _statements(scope: ast.AST) -> Iterator[ast.AST]:
    """Also those under an `if` or a `try`, but not those within a function or class."""
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, ast.stmt | ast.ExceptHandler):
            yield node
            if not isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
                yield from _statements(node)


@functools.cache
def members(scope: ast.AST) -> dict[str, ast.AST]:
    """What a module or class itself defines. For a class, that includes what its methods assign to `self`."""
    found: dict[str, ast.AST] = {}
    if isinstance(scope, ast.ClassDef):
        for node in ast.walk(scope):
            match node:
                case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store()):
                    found[node.attr] = node
    for node in _statements(scope):
        if isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
            found[node.name] = node
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            found |= {target.id: node for target in targets if isinstance(target, ast.Name)}
    return found


def parameters(definition: Definition | None) -> list[str] | None:
    """In the order of `inspect.signature`. None for what is no function."""
    if definition is None or not isinstance(definition.node, _FUNCTIONS):
        return None
    given = definition.node.args
    in_order = [*given.posonlyargs, *given.args, given.vararg, *given.kwonlyargs, given.kwarg]
    return [parameter.arg for parameter in in_order if parameter]
