"""Calling a run's callbacks on every rank, and agreeing on what they ask for."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from thinkrl.engine.ranks import Ranks
from thinkrl.training.callbacks.base import Callback, RunState
from thinkrl.training.callbacks.trainer_callback import TrainerCallbackAdapter
from thinkrl.utils.errors import InputError, describe_exception
from thinkrl.utils.logging import logger


class CallbackList:
    """A run's callbacks. Every rank must make the same calls.

    Attributes:
        state: What they are shown.
        logged: The metrics that they have logged, until the trainer takes them.
        requests: Of `stop`, `evaluate` and `save`, those that any rank's callbacks have asked for.
    """

    def __init__(
        self, callbacks: Sequence[tuple[str, Callback]], state: RunState, ranks: Ranks
    ) -> None:
        self._callbacks, self.state, self._ranks = callbacks, state, ranks
        self.logged: dict[str, float] = {}
        self.requests: set[str] = set()

    @property
    def watches_saves(self) -> bool:
        """Whether any is to be told of checkpoints."""
        return any(
            own.watches_saves
            if isinstance(own, TrainerCallbackAdapter)
            else type(own).on_save is not Callback.on_save
            for _, own in self._callbacks
        )

    def call(self, hook: str, *arguments: Any) -> None:
        """Call one method of each."""

        def call_each() -> tuple[dict[str, float], set[str]]:
            for name, callback in self._callbacks:
                _blaming(name, hook, partial(getattr(callback, hook), self.state, *arguments))
            return self.state.take_changes()

        if self._callbacks:
            changes = self._ranks.all_gather(call_each, "running the callbacks")
            self.logged |= changes[0][0]
            self.requests.update(*(requests for _, requests in changes))

    def take_logged(self) -> dict[str, float]:
        """Return `logged`, and empty it."""
        logged, self.logged = self.logged, {}
        return logged

    def state_dict(self) -> dict[str, str]:
        """Return the state of each that has one, as JSON text."""
        states = {}
        for key, own in self._with("state_dict").items():
            try:
                states[key] = json.dumps(own.state_dict(), default=lambda array: array.tolist())
            except Exception as error:  # It must not cost the checkpoint.
                logger.warning(
                    f"The state of the callback {key} is not saved ({describe_exception(error)}). "
                    "Have its state_dict return JSON values."
                )
        return states

    def load_state_dict(self, state: Mapping[str, str]) -> None:
        """Restore what `state_dict` returned, in those that the run had then too."""
        for key, own in self._with("load_state_dict").items():
            if key in state:
                _blaming(
                    key, "load_state_dict", partial(own.load_state_dict, json.loads(state[key]))
                )

    def _with(self, method: str) -> dict[str, Any]:
        own = [callback for _, callback in self._callbacks if hasattr(callback, method)]
        return {f"{type(callback).__name__} {n}": callback for n, callback in enumerate(own, 1)}


def _blaming(name: str, method: str, call: Callable[[], Any]) -> Any:
    try:
        return call()
    except Exception as error:
        raise InputError(
            f"The callback {name} failed in {method}, with {describe_exception(error)}. Fix it."
        ) from error
