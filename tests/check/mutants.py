"""Small changes to a function's syntax tree, each of which makes a mutant of it."""

import ast
import contextlib
import copy
import inspect
import textwrap

_NEGATED = {ast.Eq: ast.NotEq, ast.NotEq: ast.Eq, ast.Lt: ast.GtE, ast.GtE: ast.Lt, ast.Gt: ast.LtE, ast.LtE: ast.Gt}


def _has_only_effects(node):
    if isinstance(node, ast.Assign):
        return isinstance(node.targets[0], ast.Subscript | ast.Attribute)
    return isinstance(node, ast.AugAssign) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Call))


def any_small_change(node):
    """Leave a statement out, negate a comparison, or keep only one side of `&` or `|`."""
    if _has_only_effects(node):
        return [ast.Pass()]
    if isinstance(node, ast.Compare) and len(node.ops) == 1 and type(node.ops[0]) in _NEGATED:
        return [ast.Compare(node.left, [_NEGATED[type(node.ops[0])]()], node.comparators)]
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitAnd | ast.BitOr):
        return [node.left, node.right]
    return []


def leaving_out(target):
    """Leave out a call of that function, or a store to the column of that name."""

    def change(node):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            subject = node.value.func
        elif isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Subscript):
            subject = node.targets[0].value
        else:
            return []
        return [ast.Pass()] if ast.unparse(subject).split(".")[-1] == name_of(target) else []

    return change


def name_of(target):
    return getattr(target, "__name__", target)


def mutants(function, change):
    """The code of each mutant, by a description. `change` gives what to put in the place of a node."""
    lines, first_line = inspect.getsourcelines(function)
    tree = ast.parse(textwrap.dedent("".join(lines)))
    found = {}
    for node in ast.walk(ast.Module(tree.body[0].body, [])):
        for replacement in change(node):
            mutant = copy.deepcopy(tree, {id(node): replacement})
            namespace = {}
            exec(ast.unparse(ast.fix_missing_locations(mutant)), function.__globals__, namespace)
            place = f"{first_line + node.lineno - 1}:{node.col_offset}"
            found[f"{place} {ast.unparse(node)} -> {ast.unparse(replacement)}"] = namespace[function.__name__].__code__
    return found


@contextlib.contextmanager
def mutated(function, code):
    original = function.__code__
    function.__code__ = code
    try:
        yield
    finally:
        function.__code__ = original
