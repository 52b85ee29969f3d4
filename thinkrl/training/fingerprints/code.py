"""Hashing users' code: the file that defines a component, and the local files that it imports."""

import ast
import inspect
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from thinkrl.utils.digests import digest_of, digest_of_file
from thinkrl.utils.secrets import hide_secrets

_THINKRL = Path(__file__).resolve().parents[2]
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}
# A library that is installed from a checkout looks local, and may have thousands.
_MOST_FILES = 200


def code_fingerprints(target: Any) -> dict[str, str]:
    """Return hashes by the name of each file, for an import path, a function, a class or an object.

    ThinkRL's own code has none, as the run's config holds its version.
    """
    if isinstance(target, str):
        location = target.rpartition(":")[0]
        is_file = location.endswith(".py")
        return _of_files(location if is_file else _file_of(sys.modules.get(location)))
    if isinstance(target, partial):
        arguments = digest_of(hide_secrets([target.args, target.keywords]))
        return {**code_fingerprints(target.func), "its arguments": arguments}
    defined = inspect.unwrap(target)
    if not (inspect.isroutine(defined) or inspect.isclass(defined)):
        defined = type(defined)
    file = _file_of(inspect.getmodule(defined))
    if file is not None and _THINKRL in Path(file).resolve().parents:
        return {}
    digests = _of_files(file)
    # A file does not say which of its lambdas and inner functions is meant.
    is_named = digests and "<" not in defined.__qualname__
    return digests if is_named else digests | _of_definition(defined)


def _file_of(module: Any) -> str | None:
    return getattr(module, "__file__", None)


def _of_definition(defined: Any) -> dict[str, str]:
    """Hash a function or a class by its bytecode, as a notebook's cell has no file."""
    members = vars(defined).values() if inspect.isclass(defined) else [defined]
    functions = filter(inspect.isroutine, members)
    codes = [_bytecode(getattr(function, "__code__", None)) for function in functions]
    return {defined.__name__: digest_of(codes)}


def _bytecode(value: Any) -> Any:
    if not inspect.iscode(value):
        return value
    return [value.co_code, value.co_names, [*map(_bytecode, value.co_consts)]]


def _of_files(first: str | None) -> dict[str, str]:
    if first is None or not (start := Path(first).expanduser()).is_file():
        return {}
    files = [start.resolve()]
    if _THINKRL in files[0].parents:
        return {}
    roots = [root for entry in sys.path if _is_local(root := Path(entry).resolve())]
    for file in files:
        if _is_local(file) and len(files) < _MOST_FILES:
            files += [found for found in dict.fromkeys(_imports(file, roots)) if found not in files]
    digests: dict[str, str] = {}
    for file in files:
        # Without its folder, which may move. Files of one name share a hash.
        digests[file.name] = digest_of([digests.get(file.name), digest_of_file(file)])
    return digests


def _is_local(path: Path) -> bool:
    is_installed = _PACKAGE_FOLDERS & set(path.parts) or path.is_relative_to(_STANDARD_LIBRARY)
    return not is_installed and not path.is_relative_to(_THINKRL)


def _imports(file: Path, roots: list[Path]) -> Iterator[Path]:
    """Yield the local files that a file may import, also inside functions that have not run yet."""
    for level, module in _imported_names(file):
        if not level and module.partition(".")[0] == _THINKRL.name:
            continue
        folders = [file.parents[min(level, len(file.parents)) - 1]] if level else roots
        places = (folder.joinpath(*module.split(".")) for folder in [*folders, file.parent])
        candidates = (c for p in places for c in (Path(f"{p}.py"), p / "__init__.py"))
        yield from filter(_is_local, map(Path.resolve, filter(Path.is_file, candidates)))


def _imported_names(file: Path) -> Iterator[tuple[int, str]]:
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from ((0, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = node.module or ""
                yield node.level, module
                yield from ((node.level, f"{module}.{alias.name}") for alias in node.names)
