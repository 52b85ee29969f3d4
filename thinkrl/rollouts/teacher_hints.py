"""The prompts of self-distillation, in which the teacher is shown more than the student."""

from collections.abc import Sequence
from functools import cache

import torch

from thinkrl.algorithms.teachers.config import SUCCESS_PLACE, TeacherConfig
from thinkrl.data.batch import Batch, TeacherPrompt
from thinkrl.data.columns import fill_template
from thinkrl.data.prompts import PromptRenderer
from thinkrl.data.records import Episode, Task
from thinkrl.utils.errors import InputError, blaming
from thinkrl.utils.logging import WarnOnce
from thinkrl.utils.sequences import common_prefix_length


class TeacherHints:
    """Adds a column of the row (arXiv 2601.19897), or a correct completion (arXiv 2601.20802).

    Attributes:
        needs_groups: Whether a hint comes from the other completions of a scored group.
    """

    def __init__(self, renderer: PromptRenderer, config: TeacherConfig) -> None:
        self._renderer, self._config, self._warn = renderer, config, WarnOnce()
        self.needs_groups = config.shows_success

    def prompt(self, task: Task, success: str = "") -> TeacherPrompt:
        """Return the teacher's prompt, or raise an `InputError` that names the row."""
        with blaming(f"{task.row.place}, with its hint"):
            columns = {**task.row.columns, SUCCESS_PLACE: success}
            hint = fill_template(self._config.hint or "", columns, "teacher.hint")
            hinted = self._renderer.with_addition(task, hint).prompt_ids
        # A later trace of an episode may end its first prompt otherwise, but the hint comes before.
        num_same = common_prefix_length(hinted[::-1], task.prompt_ids[::-1])
        return TeacherPrompt(hinted[: len(hinted) - num_same], len(task.prompt_ids) - num_same)

    def added_to(self, batch: Batch, groups: Sequence[Sequence[Episode]]) -> Batch:
        """Return the batch of these groups with each row's prompt, and with `has_teacher`."""
        prompts = [prompt for group in groups for prompt in self._for_group(group)]
        has_teacher = torch.tensor([prompt is not None for prompt in prompts], dtype=torch.bool)
        batch = batch.with_columns(has_teacher=has_teacher)
        batch.teacher_prompts = tuple(prompt or TeacherPrompt() for prompt in prompts)
        return batch

    def _for_group(self, group: Sequence[Episode]) -> list[TeacherPrompt | None]:
        task, bar = group[0].task, self._config.correct_above
        correct = [e for e in group if e.reward is not None and e.reward > bar and not e.truncated]

        @cache
        def shown(success: str) -> TeacherPrompt | None:
            try:
                return self.prompt(task, success)
            except InputError as error:
                if not self.needs_groups:
                    raise
                self._warn("hint", f"{error} Such completions have no teacher.")
                return None

        prompts: list[TeacherPrompt | None] = []
        for episode in group:
            # A completion that is its own hint would only be copied.
            others = [other.completion for other in correct if other is not episode]
            prompt = (shown(others[0]) if others else None) if self.needs_groups else shown("")
            start = task.prompt_ids[: prompt.num_replaced] if prompt else ()
            # A template may have rewritten the first turn, which then cannot be replaced.
            prompts += [
                prompt if t.token_ids[: len(start)] == start else None for t in episode.traces
            ]
        return prompts
