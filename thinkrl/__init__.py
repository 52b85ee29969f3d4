"""ThinkRL: RLHF and reasoning RL for language models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from thinkrl.utils.errors import InputError, StoppedError, ThinkRLError

if TYPE_CHECKING:
    from thinkrl.training.api import train
    from thinkrl.training.checking.api import check
    from thinkrl.training.checking.result import CheckResult
    from thinkrl.training.config.files import load_config
    from thinkrl.training.config.schema import Config
    from thinkrl.training.result import TrainResult

__version__ = "0.1.0"
__all__ = [
    "CheckResult",
    "Config",
    "InputError",
    "StoppedError",
    "ThinkRLError",
    "TrainResult",
    "check",
    "load_config",
    "train",
]

# Imported on first use, so that the command line answers --help without loading torch.
_LAZY = {
    "CheckResult": "thinkrl.training.checking.result",
    "Config": "thinkrl.training.config.schema",
    "TrainResult": "thinkrl.training.result",
    "check": "thinkrl.training.checking.api",
    "load_config": "thinkrl.training.config.files",
    "train": "thinkrl.training.api",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(_LAZY[name]), name)
    raise AttributeError(f"module 'thinkrl' has no attribute {name!r}")
