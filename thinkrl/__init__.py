"""ThinkRL: RLHF and reasoning RL for language models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from thinkrl.utils.errors import InputError, StoppedError, ThinkRLError
from thinkrl.utils.version import __version__ as __version__

if TYPE_CHECKING:
    from thinkrl.api import (
        check,
        evaluate,
        export,
        generate,
        label_steps,
        load_config,
        reason,
        score,
        train,
    )
    from thinkrl.diagnostics.checking.result import CheckResult
    from thinkrl.diagnostics.report.api import report
    from thinkrl.peft.export import ExportCheck
    from thinkrl.rewards.judging.label_rows import pairs, rubrics
    from thinkrl.training.result import TrainResult
    from thinkrl.training.schema import Config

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
    "CheckResult": "thinkrl.diagnostics.checking.result",
    "Config": "thinkrl.training.schema",
    "ExportCheck": "thinkrl.peft.export",
    "TrainResult": "thinkrl.training.result",
    "check": "thinkrl.api",
    "evaluate": "thinkrl.api",
    "export": "thinkrl.api",
    "generate": "thinkrl.api",
    "label_steps": "thinkrl.api",
    "load_config": "thinkrl.api",
    "pairs": "thinkrl.rewards.judging.label_rows",
    "reason": "thinkrl.api",
    "report": "thinkrl.diagnostics.report.api",
    "rubrics": "thinkrl.rewards.judging.label_rows",
    "score": "thinkrl.api",
    "train": "thinkrl.api",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(_LAZY[name]), name)
    raise AttributeError(f"module 'thinkrl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
