"""Finds the lines on which a decorator's wrapper only passes its arguments on to the function that it wraps."""

import ast
import warnings
from collections.abc import Iterator

from tracer.failures import survived

_MAX_BYTES = 1 << 20
_Function = ast.FunctionDef | ast.AsyncFunctionDef


def _parameters(function: _Function) -> set[str]:
    return {each.arg for each in (*function.args.posonlyargs, *function.args.args, *function.args.kwonlyargs)}


def _variables(function: _Function) -> set[str]:
    assignments = (each for each in function.body if isinstance(each, ast.Assign))
    assigned = {target.id for each in assignments for target in each.targets if isinstance(target, ast.Name)}
    return _parameters(function) | assigned


def _bare_call(statement: ast.AST) -> ast.Call | None:
    """Returns the call of a statement that does nothing else: it computes no argument, and stores in no container."""
    is_local = isinstance(statement, ast.Assign) and all(isinstance(each, ast.Name) for each in statement.targets)
    value = getattr(statement, "value", None) if is_local or isinstance(statement, ast.Return | ast.Expr) else None
    while isinstance(value, ast.Await | ast.Yield | ast.YieldFrom):
        value = value.value
    if not isinstance(value, ast.Call):
        return None
    arguments = [each.value if isinstance(each, ast.Starred | ast.keyword) else each for each in value.args]
    arguments += [each.value for each in value.keywords]
    return value if all(isinstance(each, ast.Name | ast.Constant) for each in arguments) else None


def _hands_on_all(function: _Function, call: ast.Call) -> bool:
    """Tells whether a function takes any arguments at all, and the call gets them."""
    taken = {each.arg for each in (function.args.vararg, function.args.kwarg) if each}
    given = [each.value for each in call.args if isinstance(each, ast.Starred)]
    given += [each.value for each in call.keywords if each.arg is None]
    return bool(taken) and taken <= {each.id for each in given if isinstance(each, ast.Name)}


def _uses_wraps(function: _Function) -> bool:
    called = [each.func for each in function.decorator_list if isinstance(each, ast.Call)]
    return any("wraps" in (getattr(each, "id", None), getattr(each, "attr", None)) for each in called)


def _passes_through(function: _Function, enclosing: frozenset[str], call: ast.Call) -> bool:
    if isinstance(call.func, ast.Name) and call.func.id in enclosing - _variables(function):
        return _hands_on_all(function, call) or _uses_wraps(function)
    # A decorator that is a class calls `self.function`, and one that is a subclass calls `super().__call__`.
    owner = getattr(call.func, "value", None)
    is_own = getattr(owner, "id", None) == "self" or getattr(getattr(owner, "func", None), "id", None) == "super"
    return function.name == "__call__" and is_own and _hands_on_all(function, call)


def _lines(node: ast.AST, function: _Function | None, enclosing: frozenset[str]) -> Iterator[int]:
    """`enclosing` has the variables of the functions around `function`."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, _Function):
            yield from _lines(child, child, enclosing | _variables(function) if function else enclosing)
        elif function and (call := _bare_call(child)):
            if _passes_through(function, enclosing, call):
                yield from range(call.lineno, (call.end_lineno or call.lineno) + 1)
        elif not isinstance(child, ast.expr):
            yield from _lines(child, function, enclosing)


def wrapper_lines(source: bytes) -> frozenset[int]:
    """Finds none in a file that is too large, or that this Python cannot parse."""
    if len(source) <= _MAX_BYTES:
        failures = SyntaxError, ValueError, RecursionError, MemoryError
        with survived("parse a source file", *failures), warnings.catch_warnings(action="ignore"):
            return frozenset(_lines(ast.parse(source), None, frozenset()))
    return frozenset()
