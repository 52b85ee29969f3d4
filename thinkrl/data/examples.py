"""Rendering rows that already hold their answers: demonstrations, pairs and labelled answers."""

from collections.abc import Callable, Mapping
from itertools import accumulate
from typing import Any

from transformers import PreTrainedTokenizerBase

from thinkrl.data.answers import Answer, encode_answer
from thinkrl.data.columns import PROMPT_COLUMNS, check_text_or_messages
from thinkrl.data.config import DataConfig
from thinkrl.data.image_places import has_images
from thinkrl.data.processor import Processor
from thinkrl.data.records import Example, Message, Row, Trace
from thinkrl.data.rendering import DroppedRowError, Renderer
from thinkrl.data.steps import StepRenderer
from thinkrl.utils.errors import InputError
from thinkrl.utils.sequences import common_prefix_length
from thinkrl.utils.tokenizer import find_stop_tokens

Prompt = str | list[Message]

_COMPLETION_COLUMNS = ("completion", "response", "output", "answer", "solution")
_LABELS = {"true": 1.0, "1": 1.0, "false": 0.0, "0": 0.0}


class ExampleRenderer(Renderer[Example]):
    """What the renderers of offline rows share.

    Args:
        tokenizer: The model's tokenizer.
        config: The `data` section.
        max_length: The most tokens in one sequence.
        keep_tail: Keep what the chat template writes after an answer's terminator. A reward
            model is read at the last token, and others who load it will render that text too.
        processor: The model's processor, if it takes images.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        config: DataConfig,
        max_length: int,
        *,
        keep_tail: bool = False,
        processor: Processor | None = None,
    ) -> None:
        super().__init__(tokenizer, config, processor)
        self._max_length = max_length
        self._keep_tail = keep_tail
        self._stop_tokens = find_stop_tokens(tokenizer)

    def find_prompt(self, columns: Mapping[str, Any]) -> Prompt:
        """Return the prompt, which in a pair may be the start that both answers share."""
        return self.take_apart(columns)[0] or columns["text"]

    def take_apart(self, columns: Mapping[str, Any]) -> tuple[Prompt, list[Answer]]:
        """Return a row's prompt, and its answers: two for a pair, and otherwise one."""
        if "chosen" in columns or "rejected" in columns:
            return self._take_pair_apart(columns)
        if "messages" in columns:
            messages = check_text_or_messages(columns["messages"], "messages")
            roles = [] if isinstance(messages, str) else [m["role"] for m in messages]
            if "assistant" in roles[1:]:
                first = roles.index("assistant", 1)
                return messages[:first], [messages[first:]]
        name = next((name for name in _COMPLETION_COLUMNS if name in columns), None)
        if name is not None:
            return super().find_prompt(columns), [_check_answer(columns, name)]
        if isinstance(columns.get("text"), str):
            return "", [columns["text"]]
        raise InputError(
            f"no answer among the columns: {', '.join(map(str, columns))}. It needs 'messages' "
            "with a turn of the role 'assistant', or 'completion'. "
            "Name yours with data.columns.completion=NAME."
        )

    def encode(self, row: Row, prompt: Prompt, answer: Answer) -> list[Trace]:
        """Return the sequences of one of a row's answers, within the length limit."""
        # Without a prompt column, text is a whole transcript that has its own format already.
        is_wrapped = self.wraps_text and any(name in row.columns for name in PROMPT_COLUMNS)
        start: Prompt = self.as_messages(prompt)
        if self.processor is not None and has_images(row.columns):
            start, answer = self._with_pictures(row, self.as_messages(prompt), answer)
        elif isinstance(prompt, str) and isinstance(answer, str) and not is_wrapped:
            start = self.as_text(prompt)
        traces = encode_answer(
            self.tokenizer,
            start,
            answer,
            self._stop_tokens,
            keep_tail=self._keep_tail,
            template_options=self.config.chat_template_options,
            expand=self.expand,
        )
        fitted = [trace for trace in map(self._fit, traces) if any(trace.loss_mask)]
        if not fitted:
            raise DroppedRowError(f"no token of its answer is within {self._max_length} tokens.")
        return fitted

    def encode_each(self, row: Row) -> tuple[Trace, ...]:
        """Return exactly one sequence for each of the row's answers."""
        prompt, answers = self.take_apart(row.columns)
        encoded = [self.encode(row, prompt, answer) for answer in answers]
        if any(len(traces) > 1 for traces in encoded):
            raise InputError(
                "the chat template rewrites earlier turns, so an answer of several turns is not "
                "one sequence. Move all but its last turn into the prompt."
            )
        return tuple(traces[0] for traces in encoded)

    def _with_pictures(
        self, row: Row, start: list[Message], answer: Answer
    ) -> tuple[list[Message], list[Message]]:
        """A later turn of the user may have images too."""
        turns = [{"role": "assistant", "content": answer}] if isinstance(answer, str) else answer
        chat = self.show_images([*start, *turns], row.columns)
        return chat[: len(start)], chat[len(start) :]

    def _take_pair_apart(self, columns: Mapping[str, Any]) -> tuple[Prompt, list[Answer]]:
        chosen, rejected = (_check_answer(columns, name) for name in ("chosen", "rejected"))
        if isinstance(chosen, str) != isinstance(rejected, str):
            raise InputError("'chosen' and 'rejected' must both be text, or both be messages.")
        is_whole_chat = isinstance(chosen, list) and chosen[0]["role"] != "assistant"
        if not is_whole_chat and any(name in columns for name in PROMPT_COLUMNS):
            return super().find_prompt(columns), [chosen, rejected]
        length = common_prefix_length(chosen[:-1], rejected[:-1])
        if isinstance(chosen, str):
            length = max(chosen.rfind(" ", 0, length), chosen.rfind("\n", 0, length), 0)
        if length == 0:
            raise InputError(
                "'chosen' and 'rejected' share no start, and there is no prompt column. "
                "Name yours with data.columns.prompt=NAME."
            )
        return chosen[:length], [chosen[length:], rejected[length:]]

    def _fit(self, trace: Trace) -> Trace:
        limit, length = self._max_length, len(trace.token_ids)
        self.check_length(length, limit)
        if length <= limit:
            return trace
        images = trace.images
        if self.processor is not None and images:
            # Ending on a trained token, the sequence has all of an image's tokens or none.
            limit = max((t + 1 for t in range(limit) if trace.loss_mask[t]), default=0)
            kept = trace.token_ids[:limit].count(self.processor.image_token_id)
            ends = accumulate(map(self.processor.num_features, images))
            images = images[: sum(end <= kept for end in ends)]
        token_ids, mask = trace.token_ids[:limit], trace.loss_mask[:limit]
        return Trace(token_ids, mask, finish_reason="length", images=images)


class DemonstrationRenderer(ExampleRenderer):
    """Renders answers to imitate: `messages`, `prompt` and `completion`, `text`, or `chosen`."""

    def render(self, row: Row) -> Example:
        """Mark the assistant's turns for training."""
        prompt, answers = self.take_apart(row.columns)
        traces = tuple(self.encode(row, prompt, answers[0]))
        return Example(row, traces, (1.0,) * len(traces))


class PairRenderer(ExampleRenderer):
    """Renders `chosen` and `rejected`, with a `prompt` or with the start that they share."""

    def render(self, row: Row) -> Example:
        """Render the chosen answer, then the rejected one."""
        if missing := [name for name in ("chosen", "rejected") if name not in row.columns]:
            raise InputError(
                f"no '{missing[0]}' among the columns: {', '.join(map(str, row.columns))}. "
                f"This algorithm needs pairs of answers. If you have them under other names, set "
                f"data.columns.{missing[0]}=NAME."
            )
        chosen, rejected = self.encode_each(row)
        if (chosen.token_ids, chosen.images) == (rejected.token_ids, rejected.images):
            raise DroppedRowError("its two answers are the same, within the length limit.")
        return Example(row, (chosen, rejected), (1.0, 0.0))


class LabelledRenderer(ExampleRenderer):
    """Renders `prompt`, `completion` and a `label` of true or false. A pair counts as two rows."""

    def render(self, row: Row) -> Example:
        """Render the answer with 1 for desirable and 0 for undesirable."""
        traces = self.encode_each(row)
        if len(traces) == 2:
            return Example(row, traces, (1.0, 0.0))
        if "label" not in row.columns:
            raise InputError("there is no 'label'. Name your column with data.columns.label=NAME.")
        label = row.columns["label"]
        if (reward := _LABELS.get(str(label).strip().lower().removesuffix(".0"))) is None:
            raise InputError(f"'label' must be true or false, but is {label!r:.40}.")
        return Example(row, traces, (reward,))


def _check_answer(columns: Mapping[str, Any], name: str) -> Answer:
    if name not in columns:
        raise InputError(f"there is no '{name}'. Name your column with data.columns.{name}=NAME.")
    value = columns[name]
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value)
    # Saying nothing is an answer.
    return (
        value
        if isinstance(value, str) and not value.strip()
        else check_text_or_messages(value, name)
    )


RENDERERS: dict[str, Callable[..., Renderer[Example]]] = {
    "demonstrations": DemonstrationRenderer,
    "pairs": PairRenderer,
    "labelled": LabelledRenderer,
    "steps": StepRenderer,
}
