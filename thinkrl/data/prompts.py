"""Rendering rows as prompts to sample from."""

from transformers import PreTrainedTokenizerBase

from thinkrl.data.config import DataConfig
from thinkrl.data.image_places import has_images, images_in, without_images
from thinkrl.data.processor import Processor
from thinkrl.data.records import Message, Row, Task
from thinkrl.data.rendering import Renderer
from thinkrl.utils.errors import InputError


class PromptRenderer(Renderer[Task]):
    """Renders prompts to sample from.

    Args:
        tokenizer: The model's tokenizer.
        config: The `data` section.
        context_length: The most tokens that the model takes, if it has a limit.
        max_new_tokens: The room to leave for the answer.
        guide: Text that the model reads after any system message, such as how to call tools.
        processor: The model's processor, if it takes images.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        config: DataConfig,
        context_length: int | None,
        max_new_tokens: int,
        guide: str | None = None,
        processor: Processor | None = None,
    ) -> None:
        super().__init__(tokenizer, config, processor)
        self._guide = guide
        if context_length is not None and max_new_tokens >= context_length:
            raise InputError(
                f"rollout.max_new_tokens is {max_new_tokens}, which leaves no room for a prompt "
                f"in the model's {context_length} tokens. Lower it."
            )
        self._context_length = context_length
        self._max_new_tokens = max_new_tokens

    def render(self, row: Row) -> Task:
        """Render the row's prompt."""
        prompt = self.find_prompt(row.columns)
        columns = {**row.columns, "prompt": prompt}
        if images_in(prompt):
            # Logs and judges get the prompt as JSON, so its pictures move to a column.
            placed = self.show_images(self.as_messages(prompt), columns)
            prompt = without_images(placed)[-len(prompt) :]
            columns |= {"prompt": prompt, "images": list(images_in(placed))}
        return self._task_for(row._replace(columns=columns), prompt)

    def with_addition(self, task: Task, text: str) -> Task:
        """Return the task with `text` added to its last message. The row stays as it is."""
        prompt = task.row.columns["prompt"]
        if isinstance(prompt, str):
            return self._task_for(task.row, f"{prompt}\n\n{text}")
        last = _with_text_added(prompt[-1], text)
        return self._task_for(task.row, [*prompt[:-1], last])

    def _task_for(self, row: Row, prompt: str | list[Message]) -> Task:
        """Render a prompt, and check that it and its answer fit in the model."""
        shown = prompt
        if self.processor is not None and has_images(row.columns):
            shown = self.show_images(self.as_messages(prompt), row.columns)
        prompt_ids = self.encode_prompt(self._with_guide(self._with_examples(shown)))
        if not prompt_ids:
            raise InputError("the prompt has no tokens. Repair or remove the row.")
        limit = self._context_length
        if limit is not None and len(prompt_ids) + self._max_new_tokens > limit:
            raise self.overlong_error(
                f"the prompt is too long: its {len(prompt_ids)} tokens and "
                f"rollout.max_new_tokens={self._max_new_tokens} exceed the model's {limit}.",
                fix="Shorten it, lower rollout.max_new_tokens, or set data.overlong=drop.",
            )
        return Task(
            row, tuple(self.as_messages(prompt)), tuple(prompt_ids), images=images_in(shown)
        )

    def _with_examples(self, prompt: str | list[Message]) -> str | list[Message]:
        shots = self.config.examples
        if not shots:
            return prompt
        if isinstance(prompt, str) and not self.wraps_text:
            return "".join(f"{shot.prompt}{shot.completion}\n\n" for shot in shots) + prompt
        messages = self.as_messages(prompt)
        start = int(messages[0]["role"] == "system")
        turns = [
            {"role": role, "content": text}
            for shot in shots
            for role, text in (("user", shot.prompt), ("assistant", shot.completion))
        ]
        return [*messages[:start], *turns, *messages[start:]]

    def _with_guide(self, prompt: str | list[Message]) -> str | list[Message]:
        if self._guide is None:
            return prompt
        first, *rest = self.as_messages(prompt)
        if first["role"] == "system":
            return [_with_text_added(first, self._guide), *rest]
        return [{"role": "system", "content": self._guide}, first, *rest]


def _with_text_added(message: Message, text: str) -> Message:
    content = message["content"]
    if isinstance(content, list):
        return {**message, "content": [*content, {"type": "text", "text": f"\n\n{text}"}]}
    return {**message, "content": f"{content}\n\n{text}"}
