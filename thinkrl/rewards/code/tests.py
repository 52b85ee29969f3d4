"""Reads a row's tests, in the layouts that public data sets use."""

import ast
import builtins
import json
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from thinkrl.rewards.code.program import find_starter, parse
from thinkrl.utils.errors import InputError

# The first group that a row has is used, with all of its columns.
_COLUMN_GROUPS = (
    ("test_list",),
    ("test",),
    ("tests",),
    ("test_cases",),
    ("input_output",),
    ("verification_info",),
    ("official_tests",),
    ("public_tests", "private_tests", "generated_tests"),
)
_CASE_KEYS = (
    ("inputs", "outputs"),
    ("input", "output"),
    ("input", "expected_output"),
    ("stdin", "stdout"),
)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


@dataclass(frozen=True)
class StdioTests:
    """Pairs of standard input and the output that it should give."""

    cases: tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class FunctionTests:
    """Code that calls the program's functions.

    Attributes:
        script: The tests, with each case inside `with __case__():`.
        num_cases: How many such cases it has.
        names: The functions that the program must supply.
        starter: The prompt's code. The tests use its helpers, and never the program's copies.
    """

    script: str
    num_cases: int
    names: tuple[str, ...]
    starter: str


Tests = StdioTests | FunctionTests


def read_tests(columns: Mapping[str, Any], column: str | None = None) -> Tests:
    """Read the tests from `column`, or else from the usual columns.

    Raises:
        InputError: The row has no usable tests.
    """
    for group in _COLUMN_GROUPS if column is None else ((column,),):
        if found := {name: value for name in group if (value := _decoded(columns.get(name)))}:
            break
    else:
        if column is not None or not (columns.get("inputs") and columns.get("outputs")):
            raise InputError(
                f"it needs tests in a column such as '{column or 'test'}', and found none in: "
                f"{', '.join(columns)}. Name yours with the reward's `column`, or remove the row."
            )
        found = {"inputs": {name: _decoded(columns[name]) for name in ("inputs", "outputs")}}
    name, value = next(iter(found.items()))
    try:
        if _is_text(value):
            return _function_tests(_text(value), columns)
        cases = tuple(case for value in found.values() for case in _cases(value))
        if not any(expected.strip() for _, expected in cases):
            raise InputError("no case expects any output")
        return StdioTests(cases)
    except (ValueError, SyntaxError, RecursionError) as error:
        raise InputError(
            f"the tests in '{name}' cannot be used: {error}. Repair or remove the row."
        ) from error


def _decoded(value: Any) -> Any:
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError):
            return json.loads(value)
    return value


def _is_text(value: Any) -> bool:
    lines = value if isinstance(value, list | tuple) else [value]
    return all(isinstance(line, str) for line in lines)


def _text(value: Any) -> str:
    if not _is_text(value):
        raise InputError(f"{value!r:.60} is neither text nor a list of lines")
    return value if isinstance(value, str) else "\n".join(value)


def _cases(value: Any) -> list[tuple[str, str]]:
    if isinstance(value, list | tuple):
        return [case for item in value for case in _cases(item)]
    if isinstance(value, Mapping):
        if value.get("fn_name"):
            raise InputError("cases with `fn_name` must be written as asserts")
        if "test_cases" in value:
            return _cases(_decoded(value["test_cases"]))
        for first, second in _CASE_KEYS:
            given, expected = value.get(first), value.get(second)
            if isinstance(given, str) and isinstance(expected, str):
                return [(given, expected)]
            if isinstance(given, list | tuple) and isinstance(expected, list | tuple):
                if len(given) != len(expected):
                    raise InputError(f"it has {len(given)} inputs and {len(expected)} outputs")
                return [(_text(a), _text(b)) for a, b in zip(given, expected, strict=True)]
    raise InputError(f"{value!r:.60} does not hold `input` and `output` as text")


def _function_tests(text: str, columns: Mapping[str, Any]) -> FunctionTests:
    setup = [_text(_decoded(columns.get(key)) or "") for key in ("test_imports", "test_setup_code")]
    tree = parse("\n".join(filter(None, [*setup, text])))
    entry_point = columns.get("entry_point")
    if isinstance(entry_point, str):
        entry_point = entry_point.strip()
    if entry_point and not (isinstance(entry_point, str) and entry_point.isidentifier()):
        raise InputError(f"'entry_point' is {entry_point!r:.60}, not a function's name")
    if not any(isinstance(node, ast.Assert | ast.Raise | ast.Call) for node in ast.walk(tree)):
        raise InputError("they assert nothing")
    starter = find_starter(columns.get("prompt"), entry_point) if entry_point else ""
    block = _call_check(tree, entry_point)
    modules, names = _free_names(ast.Module([*parse(starter).body, *tree.body], []), entry_point)
    # The tests may reach the program through a function of their own.
    callees = (*names, *(node.name for node in tree.body if isinstance(node, _DEFINITIONS)))
    if not any(_uses(node, callees) for node in tree.body if not isinstance(node, _DEFINITIONS)):
        raise InputError("they never call the program")
    cases = [number for number, node in enumerate(block) if _is_case(node)]
    for number in cases:
        marker = ast.withitem(ast.Call(ast.Name("__case__"), [], []))
        block[number] = ast.With([marker], [block[number]], lineno=0)
    imports = "".join(f"import {module}\n" for module in modules)
    return FunctionTests(imports + ast.unparse(tree), len(cases), names, starter)


def _call_check(tree: ast.Module, entry_point: str | None) -> list[ast.stmt]:
    """Add the call that HumanEval leaves out, and return the statements that hold the cases."""
    check = {node.name: node for node in tree.body if isinstance(node, _DEFINITIONS)}.get("check")
    if check is None:
        return tree.body
    if not _uses(tree, ("check",)):
        if not entry_point:
            raise InputError("they define `check`, but no column 'entry_point' names the function")
        tree.body += parse(f"check({entry_point})").body
    calls = [node for node in tree.body if _uses(node, ("check",))]
    is_whole_test = len(calls) == 1 and ast.unparse(calls[0]) == f"check({entry_point})"
    return check.body if is_whole_test else tree.body


def _free_names(tree: ast.Module, entry_point: str | None) -> tuple[list[str], tuple[str, ...]]:
    """Return the standard modules that the tests use unimported, and the names left to supply."""
    used: set[str] = set()
    bound, owners = {"__name__"}, set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            (used if isinstance(node.ctx, ast.Load) else bound).add(node.id)
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            owners.add(node.value.id)
        elif isinstance(node, ast.alias):
            bound.add((node.asname or node.name).partition(".")[0])
        elif isinstance(node, ast.arg):
            bound.add(node.arg)
        elif name := getattr(node, "name", None):
            bound.add(name)
    _require_imports(tree)
    modules = (used - bound) & owners & sys.stdlib_module_names
    free = used - bound - modules
    missing = free - set(vars(builtins))
    if entry_point:
        if (unknown := missing - {entry_point}) and "*" not in bound:
            raise InputError(f"neither they nor the prompt define '{min(unknown)}'")
        return sorted(modules), (entry_point,)
    # A program that could supply `set` or `abs` could make any comparison true.
    if not missing:
        raise InputError("no column 'entry_point' names the function that they test")
    return sorted(modules), tuple(sorted(missing))


def _require_imports(tree: ast.Module) -> None:
    modules = [a.name for node in tree.body if isinstance(node, ast.Import) for a in node.names]
    modules += [n.module for n in tree.body if isinstance(n, ast.ImportFrom) and n.module]
    for package in {module.partition(".")[0] for module in modules}:
        if package not in sys.modules and find_spec(package) is None:
            raise InputError(f"they import '{package}', which is not installed")


def _uses(tree: ast.AST, names: tuple[str, ...]) -> bool:
    return any(isinstance(node, ast.Name) and node.id in names for node in ast.walk(tree))


def _is_case(statement: ast.stmt) -> bool:
    # HumanEval has many an `assert True`, which would be a free share.
    return not isinstance(statement, _DEFINITIONS) and any(
        isinstance(node, ast.Assert) and not isinstance(node.test, ast.Constant)
        for node in ast.walk(statement)
    )
