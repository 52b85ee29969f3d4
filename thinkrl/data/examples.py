"""Rendering rows that already hold their completions: demonstrations, pairs and labelled ones."""

from collections.abc import Callable, Collection, Mapping
from itertools import accumulate
from typing import Any

from transformers import PreTrainedTokenizerBase

from thinkrl.data.chat.messages import is_trained, normal_messages
from thinkrl.data.columns import check_text_or_messages, prompt_column, start_of_last_turn
from thinkrl.data.config import DataConfig
from thinkrl.data.context import Context
from thinkrl.data.image_places import has_images, place_images
from thinkrl.data.processor import Processor
from thinkrl.data.prompt_format import note_reasoning
from thinkrl.data.readers.layouts import COMPLETION_COLUMNS
from thinkrl.data.readers.turns import as_turns
from thinkrl.data.records import Example, Message, Row, Task, Trace
from thinkrl.data.rendering import DroppedRowError, Renderer
from thinkrl.data.steps import StepRenderer
from thinkrl.utils.errors import InputError
from thinkrl.utils.reasoning import split_thought
from thinkrl.utils.sequences import common_prefix_length
from thinkrl.utils.tokenizer import decode

Prompt = str | list[Message]
Completion = str | list[Message]

_LABELS = {"true": 1.0, "1": 1.0, "false": 0.0, "0": 0.0}


class ExampleRenderer(Renderer[Example]):
    """The base of the renderers of offline rows. Other arguments are those of `Renderer`.

    Args:
        max_length: The most tokens in one sequence.
        keep_tail: Keep what the chat template writes after a completion's stop token. A reward
            model is read at the last token, and others who load it will render that text too.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        config: DataConfig,
        max_length: int,
        *,
        keep_tail: bool = False,
        processor: Processor | None = None,
        stop_tokens: Collection[int] = (),
    ) -> None:
        super().__init__(tokenizer, config, processor, stop_tokens)
        self._max_length = self.max_tokens = max_length
        self._keep_tail = keep_tail

    def find_prompt(self, columns: Mapping[str, Any]) -> Prompt:
        """Return the prompt, which in a pair may be the start that both completions share."""
        return self.split_row(columns)[0] or columns["text"]

    def sources(self, columns: Mapping[str, Any]) -> dict[str, list[str]]:
        completions, sources = self._completion_columns(columns), super().sources(columns)
        if completions == ["text"]:
            return {"completion": completions}
        is_whole = "chosen" in completions and _is_whole_chat(as_turns(columns.get("chosen")))
        if completions == ["messages"] or is_whole or not sources["prompt"]:
            rest = (name for name in sources["prompt"] if name != prompt_column(columns))
            sources["prompt"] = [completions[0], *rest]
        return sources | {"completion": completions}

    def split_row(self, columns: Mapping[str, Any]) -> tuple[Prompt, list[Completion]]:
        """Return a row's prompt, and its completions: two for a pair, and otherwise one."""
        names = self._completion_columns(columns)
        if len(names) == 2:
            return self._split_pair(columns)
        if names == ["messages"]:
            messages = as_turns(columns["messages"])
            start = [message["role"] for message in messages].index("assistant", 1)
            return Context(columns, self.config).added_to(messages[:start]), [messages[start:]]
        if names != ["text"]:
            return self._with_prompt(columns, [_completion_in(columns, names[0])])
        if isinstance(columns.get("text"), str):
            return "", [columns["text"]]
        raise InputError(
            f"no completion among the columns: {', '.join(map(str, columns))}. It needs 'messages' "
            "with a turn of the role 'assistant', or 'completion'. "
            "Name yours with data.columns.completion=NAME."
        )

    def encode(self, row: Row, prompt: Prompt, completion: Completion) -> list[Trace]:
        """Return the sequences of one of a row's completions, within the length limit."""
        columns = row.columns
        with_images = self.processor is not None and has_images(columns)
        # Without a prompt column, text is a whole transcript that has its own format already.
        has_prompt = bool(prompt) and bool(self.config.prompt_template or prompt_column(columns))
        is_chat = with_images or (has_prompt and self.is_chat(prompt, columns))
        if isinstance(prompt, str) and isinstance(completion, str) and not is_chat:
            text = self.as_text(prompt, columns if has_prompt else {})
            traces = [self.chat.text_trace(text, completion, keep_tail=self._keep_tail)]
        else:
            traces = self._encode_chat(self.as_messages(prompt, columns), completion, columns)
        thought = _reasoning_in(completion) if self._keep_tail else ""
        if thought and thought in decode(self.tokenizer, traces[-1].token_ids):
            note_reasoning(self.tokenizer)
        fitted = [trace for trace in map(self._within_limit, traces) if any(trace.loss_mask)]
        if not fitted:
            raise DroppedRowError(
                f"no token of its completion is within {self._max_length} tokens."
            )
        return fitted

    def encode_each(self, row: Row) -> tuple[Trace, ...]:
        """Return exactly one sequence for each of the row's completions."""
        prompt, completions = self.split_row(row.columns)
        encoded = [self.encode(row, prompt, completion) for completion in completions]
        if any(len(traces) > 1 for traces in encoded):
            raise InputError(
                "the chat template rewrites earlier turns, so a completion of several turns is not "
                "one sequence. Move all but its last turn into the prompt."
            )
        return tuple(traces[0] for traces in encoded)

    def _encode_chat(
        self, start: list[Message], completion: Completion, columns: Mapping[str, Any]
    ) -> list[Trace]:
        messages = normal_messages([*start, *_as_messages(completion)])
        if not any(map(is_trained, messages[len(start) :])):
            raise DroppedRowError("it has no turn of the assistant that is to be trained.")
        if self.processor is not None and has_images(columns):
            # A later turn of the user may have images too.
            messages = place_images(messages, columns)
        if self._keep_tail:
            end = max(i for i, message in enumerate(messages) if is_trained(message)) + 1
            return [self.chat.transcript(self.conversation(messages[:end], columns))]
        return self.chat.traces(self.conversation(messages, columns), len(start))

    def _completion_columns(self, columns: Mapping[str, Any]) -> list[str]:
        if "chosen" in columns or "rejected" in columns:
            return ["chosen", "rejected"]
        name = next((name for name in COMPLETION_COLUMNS if name in columns), None)
        if "messages" in columns:
            messages = check_text_or_messages(columns["messages"], "messages")
            roles = [] if isinstance(messages, str) else [m["role"] for m in messages]
            # A conversation that ends in a question goes on in the column beside it.
            if "assistant" in roles[1:] and (name is None or roles[-1] == "assistant"):
                return ["messages"]
        return [name or "text"]

    def _with_prompt(
        self, columns: Mapping[str, Any], completions: list[Completion]
    ) -> tuple[Prompt, list[Completion]]:
        """In TRL's `prompt`, a last turn of the assistant is the start of the completion."""
        prompt, given = super().find_prompt(columns), columns.get("prompt")
        if self.config.prompt_template or not isinstance(given, list):
            return prompt, completions
        given = as_turns(given)
        if start_of_last_turn(given) == len(given):
            return prompt, completions
        return prompt, [_continuing(given[-1], completion) for completion in completions]

    def _split_pair(self, columns: Mapping[str, Any]) -> tuple[Prompt, list[Completion]]:
        chosen, rejected = (_completion_in(columns, name) for name in ("chosen", "rejected"))
        if isinstance(chosen, str) != isinstance(rejected, str):
            raise InputError("'chosen' and 'rejected' must both be text, or both be messages.")
        if not _is_whole_chat(chosen) and (self.config.prompt_template or prompt_column(columns)):
            return self._with_prompt(columns, [chosen, rejected])
        length = common_prefix_length(chosen[:-1], rejected[:-1])
        if isinstance(chosen, str):
            length = max(chosen.rfind(" ", 0, length), chosen.rfind("\n", 0, length), 0)
        if length == 0:
            raise InputError(
                "'chosen' and 'rejected' share no start, and there is no prompt column. "
                "Name yours with data.columns.prompt=NAME."
            )
        start = chosen[:length]
        prompt = start if isinstance(start, str) else Context(columns, self.config).added_to(start)
        return prompt, [chosen[length:], rejected[length:]]

    def _within_limit(self, trace: Trace) -> Trace:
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
    """Renders what to imitate: `messages`, `prompt` and `completion`, `text`, or `chosen`."""

    def render(self, row: Row) -> Example:
        """Mark the assistant's turns for training."""
        prompt, completions = self.split_row(row.columns)
        traces = tuple(self.encode(row, prompt, completions[0]))
        return Example(row, traces, (1.0,) * len(traces))

    def written_for(self, task: Task) -> Trace:
        """Return the completion that a task's row holds, after the task's own prompt."""
        columns = task.row.columns
        name = self._completion_columns(columns)[0]
        if name == "text":
            raise InputError(
                f"no completion among the columns: {', '.join(map(str, columns))}. Name yours "
                "with data.columns.completion=NAME."
            )
        completion = _completion_in(columns, name)
        is_whole = name == "messages" or _is_whole_chat(completion)
        return self.encode(
            task.row, columns["prompt"], completion[-1:] if is_whole else completion
        )[-1]


class PairRenderer(ExampleRenderer):
    """Renders `chosen` and `rejected`, with a `prompt` or with the start that they share."""

    def render(self, row: Row) -> Example:
        """Render the chosen completion, then the rejected one."""
        if missing := [name for name in ("chosen", "rejected") if name not in row.columns]:
            raise InputError(
                f"no '{missing[0]}' among the columns: {', '.join(map(str, row.columns))}. "
                f"This algorithm needs pairs of completions. If they have other names, set "
                f"data.columns.{missing[0]}=NAME."
            )
        chosen, rejected = self.encode_each(row)
        if (chosen.token_ids, chosen.images) == (rejected.token_ids, rejected.images):
            raise DroppedRowError("its two completions are the same, within the length limit.")
        return Example(row, (chosen, rejected), (1.0, 0.0))


class LabelledRenderer(ExampleRenderer):
    """Renders `prompt`, `completion` and a `label` of true or false. A pair counts as two rows."""

    def render(self, row: Row) -> Example:
        """Render the completion with 1 for desirable and 0 for undesirable."""
        traces = self.encode_each(row)
        if len(traces) == 2:
            return Example(row, traces, (1.0, 0.0))
        if "label" not in row.columns:
            raise InputError("there is no 'label'. Name your column with data.columns.label=NAME.")
        label = row.columns["label"]
        if (reward := _LABELS.get(str(label).strip().lower().removesuffix(".0"))) is None:
            raise InputError(f"'label' must be true or false, but is {label!r:.40}.")
        return Example(row, traces, (reward,))

    def sources(self, columns: Mapping[str, Any]) -> dict[str, list[str]]:
        sources = super().sources(columns)
        return sources if len(sources["completion"]) == 2 else sources | {"label": ["label"]}

    def encode(self, row: Row, prompt: Prompt, completion: Completion) -> list[Trace]:
        """A conversation's label is about its last turn."""
        if self._completion_columns(row.columns) == ["messages"] and not isinstance(
            completion, str
        ):
            last = max(i for i, turn in enumerate(completion) if turn["role"] == "assistant")
            completion = [*({**turn, "weight": 0} for turn in completion[:last]), completion[last]]
        return super().encode(row, prompt, completion)


def _as_messages(completion: Completion) -> list[Message]:
    if isinstance(completion, str):
        return [{"role": "assistant", "content": completion}]
    return completion


def _reasoning_in(completion: Completion) -> str:
    last = normal_messages(_as_messages(completion))[-1]
    given = last.get("reasoning_content") or split_thought(str(last["content"])).reasoning
    return str(given).strip()


def _is_whole_chat(completion: Any) -> bool:
    return isinstance(completion, list) and completion[0]["role"] != "assistant"


def _continuing(begun: Message, completion: Completion) -> Completion:
    begun, first, *rest = normal_messages([begun, *_as_messages(completion)])
    if "tool_calls" in begun or first["role"] != "assistant":
        return [{**begun, "weight": 0}, first, *rest]
    return [{**begun, **first, "content": begun["content"] + first["content"]}, *rest]


def _completion_in(columns: Mapping[str, Any], name: str) -> Completion:
    if name not in columns:
        raise InputError(f"there is no '{name}'. Name your column with data.columns.{name}=NAME.")
    value = columns[name]
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value)
    is_blank = isinstance(value, str) and not value.strip()  # Saying nothing is a completion too.
    return str(value) if is_blank else check_text_or_messages(value, name)


RENDERERS: dict[str, Callable[..., Renderer[Example]]] = {
    "demonstrations": DemonstrationRenderer,
    "pairs": PairRenderer,
    "labelled": LabelledRenderer,
    "steps": StepRenderer,
}
