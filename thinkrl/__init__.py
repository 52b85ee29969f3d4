"""ThinkRL: RLHF and reasoning RL for language models."""

# The functions are named only in `__all__`, and type checkers find them by the star import.
# ruff: noqa: F403, F405

from importlib import import_module
from typing import TYPE_CHECKING, Any

from thinkrl.utils.errors import InputError, StoppedError, ThinkRLError
from thinkrl.utils.version import __version__ as __version__

if TYPE_CHECKING:
    from thinkrl.api import *
    from thinkrl.diagnostics.checking.result import CheckResult
    from thinkrl.diagnostics.planning.result import Plan
    from thinkrl.training.callbacks.base import Callback, RunState
    from thinkrl.training.exporting.api import ExportCheck
    from thinkrl.training.result import TrainResult
    from thinkrl.training.schema import Config
    from thinkrl.training.trackers import Tracker

__all__ = [
    "Callback",
    "CheckResult",
    "Config",
    "ExportCheck",
    "InputError",
    "Plan",
    "RunState",
    "StoppedError",
    "ThinkRLError",
    "Tracker",
    "TrainResult",
    "check",
    "evaluate",
    "export",
    "generate",
    "label_steps",
    "load_config",
    "pairs",
    "plan",
    "reason",
    "report",
    "rubrics",
    "score",
    "train",
]

_OUTSIDE_API = {
    "Callback": "thinkrl.training.callbacks.base",
    "CheckResult": "thinkrl.diagnostics.checking.result",
    "Config": "thinkrl.training.schema",
    "ExportCheck": "thinkrl.training.exporting.api",
    "Plan": "thinkrl.diagnostics.planning.result",
    "RunState": "thinkrl.training.callbacks.base",
    "Tracker": "thinkrl.training.trackers",
    "TrainResult": "thinkrl.training.result",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the command line shows --help without loading torch.
    if name == "train":
        # With all that it needs, so that a process which forks its runs imports torch only once.
        import_module("thinkrl.training.run")
    if name in __all__:
        return getattr(import_module(_OUTSIDE_API.get(name, "thinkrl.api")), name)
    raise AttributeError(f"module 'thinkrl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
