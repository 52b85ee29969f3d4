"""ThinkRL: RLHF and reasoning RL for language models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from thinkrl.utils.errors import InputError, StoppedError, ThinkRLError

if TYPE_CHECKING:
    from thinkrl.peft.export import ExportCheck
    from thinkrl.training.api import train
    from thinkrl.training.checking.api import check
    from thinkrl.training.checking.result import CheckResult
    from thinkrl.training.commands.api import evaluate, export, generate, label_steps, reason, score
    from thinkrl.training.commands.judge import pairs, rubrics
    from thinkrl.training.config.files import load_config
    from thinkrl.training.config.schema import Config
    from thinkrl.training.report.api import report
    from thinkrl.training.result import TrainResult

__version__ = "0.1.0"
__all__ = [
    "CheckResult",
    "Config",
    "ExportCheck",
    "InputError",
    "StoppedError",
    "ThinkRLError",
    "TrainResult",
    "check",
    "evaluate",
    "export",
    "generate",
    "label_steps",
    "load_config",
    "pairs",
    "reason",
    "report",
    "rubrics",
    "score",
    "train",
]

# Imported on first use, so that the command line answers --help without loading torch.
_LAZY = {
    "CheckResult": "thinkrl.training.checking.result",
    "Config": "thinkrl.training.config.schema",
    "ExportCheck": "thinkrl.peft.export",
    "TrainResult": "thinkrl.training.result",
    "check": "thinkrl.training.checking.api",
    "evaluate": "thinkrl.training.commands.api",
    "export": "thinkrl.training.commands.api",
    "generate": "thinkrl.training.commands.api",
    "label_steps": "thinkrl.training.commands.api",
    "load_config": "thinkrl.training.config.files",
    "pairs": "thinkrl.training.commands.judge",
    "reason": "thinkrl.training.commands.api",
    "report": "thinkrl.training.report.api",
    "rubrics": "thinkrl.training.commands.judge",
    "score": "thinkrl.training.commands.api",
    "train": "thinkrl.training.api",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(_LAZY[name]), name)
    raise AttributeError(f"module 'thinkrl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
