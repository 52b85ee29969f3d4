"""Running a `TrainerCallback` that was written for transformers or TRL."""

import re
from collections.abc import Mapping, Sequence
from numbers import Real
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import transformers

from thinkrl.data.records import Episode
from thinkrl.training.callbacks.base import Callback, RunState
from thinkrl.utils.errors import InputError

_TRL_NAMES = {
    r"reward/mean": "reward",
    r"reward/std": "reward_std",
    r"reward/flat_groups": "frac_reward_zero_std",
    r"reward/(.+)/mean": r"rewards/\1/mean",
    r"rollout/entropy": "entropy",
    r"rollout/length": "completions/mean_length",
    r"rollout/truncated": "completions/clipped_ratio",
    r"eval/reward/(.+)/mean": r"eval_rewards/\1/mean",
    r"eval/(\w+)": r"eval_\1",
}
_NEVER_CALLED = ("on_substep_end", "on_pre_optimizer_step", "on_optimizer_step")


class TrainerCallbackAdapter(Callback):
    """Gives it a real `state` and `control`, a few `args`, and the metrics under both names."""

    def __init__(self, callback: Any) -> None:
        if isinstance(callback, transformers.EarlyStoppingCallback):
            raise InputError("it needs transformers' own trainer. Set train.early_stopping.")
        self._callback, self._state = callback, transformers.TrainerState()
        if missing := list(filter(self._overrides, _NEVER_CALLED)):
            raise InputError(f"no run calls its {missing[0]}. Move that to on_step_end.")
        self.watches_saves = self._overrides("on_save")

    def on_start(self, run: RunState) -> None:
        train = run.config["train"]
        self._args = SimpleNamespace(
            output_dir=str(run.output_dir),
            max_steps=train["steps"],
            num_train_epochs=train.get("epochs"),
            learning_rate=run.config["algorithm"]["learning_rate"],
            seed=train["seed"],
            logging_steps=1,
            eval_steps=train["eval_every"],
            save_steps=train["save_every"],
        )
        self._state.max_steps, self._state.epoch = train["steps"], run.epoch or 0.0
        self._state.is_world_process_zero = self._state.is_local_process_zero = run.is_main
        self._call(run, "on_init_end", "on_train_begin", "on_epoch_begin")

    def on_step_start(self, run: RunState) -> None:
        self._call(run, "on_step_begin")

    def on_step(self, run: RunState, metrics: Mapping[str, float]) -> None:
        has_ended_epoch = int(run.epoch or 0) > int(self._state.epoch)
        self._call(run, "on_step_end")
        self._log(run, metrics)
        if has_ended_epoch:
            self._call(run, "on_epoch_end", "on_epoch_begin")

    def on_evaluation(
        self, run: RunState, metrics: Mapping[str, float], episodes: Sequence[Episode]
    ) -> None:
        self._call(run, "on_evaluate", metrics=self._log(run, metrics))

    def on_save(self, run: RunState, checkpoint: Path) -> None:
        self._call(run, "on_save")

    def on_end(self, run: RunState) -> None:
        self._call(run, "on_train_end")

    def _overrides(self, event: str) -> bool:
        return getattr(type(self._callback), event) is not getattr(
            transformers.TrainerCallback, event
        )

    def _log(self, run: RunState, metrics: Mapping[str, float]) -> dict[str, Any]:
        """Whatever it adds to the logs is logged."""
        logs = dict(metrics)
        for name, value in metrics.items():
            matches = ((re.fullmatch(ours, name), theirs) for ours, theirs in _TRL_NAMES.items())
            logs |= {match.expand(theirs): value for match, theirs in matches if match}
        given = {*logs, "step"}
        self._state.log_history.append({**logs, "step": run.step})
        self._call(run, "on_log", logs=logs)
        run.log({k: float(v) for k, v in logs.items() if k not in given and isinstance(v, Real)})
        return logs

    def _call(self, run: RunState, *events: str, **more: Any) -> None:
        self._state.global_step, self._state.epoch = run.step, run.epoch or 0.0
        more |= {"model": run.model, "processing_class": run.tokenizer}
        for event in events:
            control = transformers.TrainerControl()
            control = (
                getattr(self._callback, event)(self._args, self._state, control, **more) or control
            )
            for is_asked, ask in (
                (control.should_training_stop, run.stop),
                (control.should_evaluate, run.evaluate),
                (control.should_save, run.save),
            ):
                if is_asked:
                    ask()
