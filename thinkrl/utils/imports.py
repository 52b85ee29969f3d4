"""Importing optional dependencies and users' own code."""

import importlib
import importlib.util
import inspect
import json
import shlex
import sys
from collections.abc import Callable, Iterable, Mapping
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

from pydantic import ValidationError

from thinkrl.utils.errors import InputError, describe_exception, refuse_hidden, suggest
from thinkrl.utils.seeding import derive_seed

PYTHON_PREFIX = "python:"


def require_extra(module: str, extra: str) -> None:
    """Check that an optional dependency is installed, or say how to install it."""
    if importlib.util.find_spec(module) is None:
        source = _installed_from(extra)
        command = shlex.join([sys.executable, "-m", "pip", "install", *(source or [f".[{extra}]"])])
        raise InputError(
            f"This needs the '{module}' package, which is not installed. "
            f"{'Run' if source else 'In a clone of ThinkRL, run'}: {command}"
        )


def passed_from_python(label: str) -> str:
    """Return what a stored config has in place of an object that cannot be stored."""
    return f"{PYTHON_PREFIX}{label}"


def pass_again(what: str) -> InputError:
    """Return the error for such an object, when the config is read again."""
    return InputError(
        f"{what} came from the script or notebook that started the run, so the run folder does not "
        "hold it. From Python, pass it again among the overrides, or pass the same config. On the "
        'command line, override its key with a file, as in "rewards=[my_rewards.py:correct]".'
    )


def import_object(path: str) -> Any:
    """Import `file.py:name` or `package.module:name`.

    Raises:
        InputError: The file, module or name is missing, or importing it raised.
    """
    location, _, name = path.rpartition(":")
    if not location or not name:
        raise InputError(f"'{path}' is not an import path. Write it as FILE.py:NAME.")
    is_gone = location == "__main__" and not hasattr(sys.modules["__main__"], name)
    if path.startswith(PYTHON_PREFIX) or is_gone or "<" in name:
        raise pass_again(f"'{name}'")
    module = _import_file(Path(location)) if location.endswith(".py") else _import_module(location)
    if not hasattr(module, name):
        public = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
        raise InputError(f"{location} defines no '{name}'. {suggest(name, public)}")
    return getattr(module, name)


def construct(
    component: Callable[..., Any], options: Mapping[str, Any], other_keys: Iterable[str] = ()
) -> Any:
    """Build a class from the options in a config, or raise an `InputError` that names the fault."""
    refuse_hidden(options)
    parameters = inspect.signature(component).parameters
    if not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        for key in options.keys() - parameters.keys():
            hint = suggest(key, [*parameters, *other_keys])
            raise InputError(f"it has no option '{key}'. {hint}")
    try:
        return component(**options)
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(f"its option '{fault['loc'][0]}': {fault['msg']}.") from error
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"it could not be built: {describe_exception(error)}.") from error


def _installed_from(extra: str) -> list[str]:
    """Return pip's arguments for this copy with an extra, if its origin is known (PEP 610).

    ThinkRL is not on PyPI, where its bare name could fetch a stranger's package.
    """
    from urllib.request import url2pathname  # It is slow to import.

    try:
        origin = json.loads(metadata.distribution("thinkrl").read_text("direct_url.json") or "")
    except (metadata.PackageNotFoundError, ValueError):
        return []
    url = origin["url"]
    if vcs := origin.get("vcs_info"):
        # The pip that comes with Python 3.11 refuses a named requirement whose URL has no host.
        url = url.replace("file:///", "file://localhost/", 1)
        return [f"thinkrl[{extra}] @ {vcs['vcs']}+{url}@{vcs['commit_id']}"]
    if not url.startswith("file:"):
        return [f"thinkrl[{extra}] @ {url}"]
    path = Path(url2pathname(urlsplit(url).path))
    editable = ["--editable"] if origin.get("dir_info", {}).get("editable") else []
    return [*editable, f"{path}[{extra}]"] if path.exists() else []


def _import_module(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        raise InputError(
            f"Could not import '{name}': {describe_exception(error)}. "
            "Install it, or name a file instead, as FILE.py:NAME."
        ) from error


def _import_file(path: Path) -> ModuleType:
    path = path.expanduser().resolve()
    if not path.is_file():
        raise InputError(f"There is no file {path}. Paths are relative to the current folder.")
    # Keyed by content, so that a notebook sees an edited file and an unchanged one runs once.
    name = f"_thinkrl_user_{path.stem}_{derive_seed(str(path), path.read_bytes().hex()):x}"
    if name in sys.modules:
        return sys.modules[name]
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    # As for a script, the file may import its neighbours.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    try:
        # Running the file is the point: the user named it in their own config.
        code = compile(path.read_bytes(), str(path), "exec")
        exec(code, module.__dict__)  # nosec B102
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        reason = describe_exception(error, str(path))
        raise InputError(f"Importing {path} failed with {reason}. Fix that file.") from error
    return module
