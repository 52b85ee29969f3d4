"""Rendering rows as prompts to sample from."""

from collections.abc import Mapping, Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from thinkrl.data.chat.messages import (
    SYSTEM_ROLES,
    Conversation,
    Tool,
    normal_messages,
    normal_tools,
)
from thinkrl.data.config import DataConfig
from thinkrl.data.context import exchanges, with_text_added
from thinkrl.data.image_places import has_images, images_in, place_images, without_images
from thinkrl.data.processor import Processor
from thinkrl.data.records import Message, Row, Task
from thinkrl.data.rendering import Renderer
from thinkrl.utils.errors import InputError


class PromptRenderer(Renderer[Task]):
    """Renders prompts to sample from. Other arguments are those of `Renderer`.

    Args:
        context_length: The most tokens that the model takes, if it has a limit.
        max_new_tokens: The room to leave for the completion.
        tools: Those of an environment, which take the place of a row's.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        config: DataConfig,
        context_length: int | None,
        max_new_tokens: int,
        processor: Processor | None = None,
        tools: Sequence[Tool] | None = None,
    ) -> None:
        super().__init__(tokenizer, config, processor)
        self._tools = normal_tools(tools)
        self.runs_calls = tools is not None
        if context_length is not None and max_new_tokens >= context_length:
            raise InputError(
                f"rollout.max_new_tokens is {max_new_tokens}, which leaves no room for a prompt "
                f"in the model's {context_length} tokens. Lower it."
            )
        self.max_tokens = context_length
        self._max_new_tokens = max_new_tokens

    def render(self, row: Row) -> Task:
        """Render the row's prompt."""
        prompt = self.find_prompt(row.columns)
        columns = {**row.columns, "prompt": prompt}
        if isinstance(prompt, list) and images_in(prompt):
            # Logs and judges get the prompt as JSON, so its images move to a column.
            placed = place_images(self.as_messages(prompt), columns)
            prompt = without_images(placed)[-len(normal_messages(prompt)) :]
            columns |= {"prompt": prompt, "images": list(images_in(placed))}
        return self._task_for(row._replace(columns=columns), prompt)

    def with_addition(self, task: Task, text: str) -> Task:
        """Return the task with `text` added to its last message. The row stays as it is."""
        prompt = task.row.columns["prompt"]
        if isinstance(prompt, str):
            return self._task_for(task.row, f"{prompt}\n\n{text}")
        last = with_text_added(prompt[-1], text)
        return self._task_for(task.row, [*prompt[:-1], last])

    def conversation(self, messages: Sequence[Message], columns: Mapping[str, Any]) -> Conversation:
        """Any few-shot examples follow the system message."""
        start = int(messages[0]["role"] in SYSTEM_ROLES)
        examples = exchanges((shot.prompt, shot.completion) for shot in self.config.examples)
        return super().conversation([*messages[:start], *examples, *messages[start:]], columns)

    def tools_for(self, columns: Mapping[str, Any]) -> list[Tool]:
        return self._tools or super().tools_for(columns)

    def as_text(self, prompt: str, columns: Mapping[str, Any] | None = None) -> str:
        """Any few-shot examples follow the system message."""
        examples = "".join(f"{s.prompt}{s.completion}\n\n" for s in self.config.examples)
        return super().as_text(examples + prompt, columns)

    def _task_for(self, row: Row, prompt: str | list[Message]) -> Task:
        """Render a prompt, and check that it and its completion fit in the model."""
        shown, messages = prompt, self.as_messages(prompt, row.columns)
        if self.processor is not None and has_images(row.columns):
            shown = place_images(messages, row.columns)
        prompt_ids, opening = self.encode_prompt(shown, row.columns)
        if not prompt_ids:
            raise InputError("the prompt has no tokens. Repair or remove the row.")
        limit, room = self.max_tokens, self._max_new_tokens
        if limit is not None and len(prompt_ids) + room > limit:
            raise self.overlong_error(
                f"the prompt is too long: it has {self.counted(len(prompt_ids))} tokens, "
                f"and with rollout.max_new_tokens={room} exceeds the model's {limit}.",
                fix="Shorten it, lower rollout.max_new_tokens, or set data.overlong=drop.",
            )
        return Task(row, tuple(messages), prompt_ids, images=images_in(shown), opening=opening)
