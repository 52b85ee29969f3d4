"""One entry of the `callbacks` section of a config."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Any

from pydantic import BeforeValidator

from thinkrl.config.components import ComponentConfig
from thinkrl.registry import CALLBACK_REGISTRY
from thinkrl.training.callbacks.base import Callback, RunState
from thinkrl.utils.errors import InputError, blaming
from thinkrl.utils.imports import PYTHON_PREFIX, construct, passed_from_python


class CallbackConfig(ComponentConfig):
    """One entry of `callbacks`. Other keys go to its constructor, and a name needs no braces."""

    name: Any
    """`FILE.py:CLASS`, or from Python the object. It is a `thinkrl.Callback`, a `TrainerCallback`
    of transformers, or a function that takes what `on_step` does."""

    @property
    def import_path(self) -> str:
        """An object that was built already cannot be built again from its class's name."""
        is_named = isinstance(self.name, str | type) or inspect.isfunction(self.name)
        return super().import_path if is_named else passed_from_python(type(self.name).__name__)

    def build(self) -> Callback:
        """Import the callback, and give it its options."""
        from transformers import TrainerCallback

        from thinkrl.training.callbacks.trainer_callback import TrainerCallbackAdapter

        with blaming(f"callbacks: {self.import_path}"):
            found = CALLBACK_REGISTRY[self.name] if isinstance(self.name, str) else self.name
            options = self.model_extra or {}
            if inspect.isclass(found):
                found, options = construct(found, options), {}
            if callable(found) and not isinstance(found, Callback | TrainerCallback):
                return _OnStep(partial(found, **options))
            if options:
                raise InputError(f"it is built already, so it cannot take {', '.join(options)}.")
            if isinstance(found, TrainerCallback):
                return TrainerCallbackAdapter(found)
            if not isinstance(found, Callback):
                raise InputError(f"it is a {type(found).__name__}. Subclass thinkrl.Callback.")
            _check_hooks(found)
            return found


class _OnStep(Callback):
    def __init__(self, function: Callable[[RunState, Mapping[str, float]], object]) -> None:
        self._function = function

    def on_step(self, run: RunState, metrics: Mapping[str, float]) -> None:
        self._function(run, metrics)


def with_callbacks(values: dict[str, Any], callbacks: Any) -> dict[str, Any]:
    """Return a config with these too. They replace what a run has stored of earlier objects."""
    if not (added := _as_list(callbacks)):
        return values
    given = {CallbackConfig.model_validate(entry).import_path for entry in added}

    def is_replaced(entry: Any) -> bool:
        name = str(entry.get("name") if isinstance(entry, Mapping) else entry)
        return "library_versions" in values and (name.startswith(PYTHON_PREFIX) or name in given)

    own = [entry for entry in _as_list(values.get("callbacks") or []) if not is_replaced(entry)]
    return {**values, "callbacks": [*own, *added]}


def _as_list(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]


def _check_hooks(callback: Callback) -> None:
    """A misspelt method would silently never run."""
    known = [name for name in vars(Callback) if name.startswith("on_")]
    for name in (name for name in dir(type(callback)) if name.startswith("on_")):
        if name not in known:
            raise InputError(f"no run calls its {name}. The methods are: {', '.join(known)}.")


Callbacks = Annotated[tuple[CallbackConfig, ...], BeforeValidator(_as_list)]
"""The `callbacks` section. One needs no list."""
