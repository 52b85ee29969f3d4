"""The `reward_model` reward: the score of a sequence-classification model."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Literal

import torch
from pydantic import NonNegativeInt, PositiveInt, validate_call
from transformers import PreTrainedModel

from thinkrl.data.batch import Batch
from thinkrl.data.prompt_format import prompt_format, reads_reasoning
from thinkrl.data.prompts import PromptRenderer
from thinkrl.data.records import Episode, Message, Trace
from thinkrl.models.config import DeviceMap, ModelConfig
from thinkrl.models.loading.placement import input_device
from thinkrl.models.loading.source import ModelSource
from thinkrl.models.policies.scalar import ScalarPolicy, final_rewards, is_scalar_decoder
from thinkrl.peft.adapters import load_for_inference
from thinkrl.rewards.base import Failure, Reward, Score
from thinkrl.rewards.labels import LabelScore
from thinkrl.utils.errors import InputError


class RewardModelReward(Reward):
    """The score of a reward model: one that ThinkRL trained, or any sequence classifier.

    The model reads the text of the prompt and the answer with its own tokenizer: in its chat
    template, or for an encoder as a pair of sentences. With one output, the score is that logit;
    with several, it is the probability of one label. Text that is too long is a failure.

    Args:
        model: A hub id or a folder.
        label: The name of the label to reward. It is needed unless the names make it evident, as
            `safe` and `unsafe` do.
        class_index: The label's number, in place of its name.
        output: Give the label's `probability` or its `logit`. By default the logit of a model with
            one output or trained for regression, and otherwise the probability.
        chat: Whether a decoder gets text prompts as chat. By default as in its training, if that
            was by ThinkRL, and otherwise if it has a template.
        device: A torch device.
        device_map: Spreads a large model over several devices, as `model.device_map` does.
        max_tokens_per_microbatch: The most tokens in one forward pass.
        trust_remote_code: Run Python code that comes with the model.
    """

    @validate_call
    def __init__(
        self,
        *,
        model: str | Path,
        label: str | None = None,
        class_index: NonNegativeInt | None = None,
        output: Literal["probability", "logit"] | None = None,
        chat: bool | None = None,
        device: str = "auto",
        device_map: DeviceMap | None = None,
        max_tokens_per_microbatch: PositiveInt = 4096,
        trust_remote_code: bool = False,
    ) -> None:
        settings = ModelConfig(
            name=str(model),
            device=device,
            device_map=device_map,
            trust_remote_code=trust_remote_code,
        )
        self._source = source = ModelSource.open(settings, key="its model")
        if source.head_kind == "language":
            raise InputError(
                f"'{model}' is not a sequence classifier. The reward_model algorithm trains one."
            )
        self._label = LabelScore.choose(source, label, class_index, output)
        data = prompt_format(source.tokenizer, chat=chat)
        self._max_tokens = max_tokens_per_microbatch
        self._max_length = min(
            source.context_length or torch.inf, source.tokenizer.model_max_length
        )
        self._renderer = PromptRenderer(source.tokenizer, data, source.context_length, 0)

    @torch.no_grad()
    def score(self, episodes: Sequence[Episode]) -> list[Score]:
        if self._policy is None:
            return [self._classify(episode) for episode in episodes]
        traces = [self._encode(episode) for episode in episodes]
        batch = Batch.from_traces([trace for trace in traces if isinstance(trace, Trace)])
        rewards = self._policy.score_in_parts(batch, self._max_tokens, ("rewards",)).rewards
        logits = final_rewards(rewards, batch["loss_mask"]) if batch.num_rows else torch.empty(0)
        scores = iter(self._label.of(logits[:, None]).tolist())
        return [trace if isinstance(trace, Failure) else next(scores) for trace in traces]

    @cached_property
    def _model(self) -> PreTrainedModel:
        """Loaded at first use, so that faults in the data are reported first."""
        return load_for_inference(self._source, self._source.head_kind)

    @cached_property
    def _policy(self) -> ScalarPolicy | None:
        """A decoder with one score takes the fast path, where a group's prompt is read once."""
        return ScalarPolicy(self._model) if is_scalar_decoder(self._model) else None

    def _encode(self, episode: Episode) -> Trace | Failure:
        renderer, columns = self._renderer, episode.task.row.columns
        turns = list(episode.replies)
        if reads_reasoning(renderer.tokenizer):
            whole = episode.opening + episode.completion
            turns = [*episode.turns[:-1], {**episode.turns[-1], "content": whole}]
        *context, answer = renderer.as_messages([*episode.task.messages, *turns])
        if renderer.is_chat(columns["prompt"], {}):
            try:
                trace = renderer.chat.transcript(renderer.conversation([*context, answer], columns))
            except InputError as error:
                return Failure(str(error).rstrip("."))
        else:
            trace = renderer.chat.text_trace(_as_text(context), answer["content"], keep_tail=True)
        # transformers reads a classifier at its last token that is not the pad token.
        token_ids = list(trace.token_ids)
        pad_token_id = self._model.config.get_text_config().pad_token_id
        while len(token_ids) > 2 and token_ids[-1] == pad_token_id:
            token_ids.pop()
        mask = (False,) * (len(token_ids) - 1) + (True,)
        return self._check_length(len(token_ids)) or Trace(tuple(token_ids), mask)

    def _classify(self, episode: Episode) -> Score:
        tokenizer = self._source.tokenizer
        if hasattr(self._model, "score"):
            if isinstance(trace := self._encode(episode), Failure):
                return trace
            inputs = {"input_ids": torch.tensor([trace.token_ids])}
        else:
            *context, last = *episode.task.messages, *episode.replies
            prompt, answer = [_as_text(context)], [last["content"]]
            inputs = tokenizer(prompt, answer, return_tensors="pt", verbose=False)
        if failure := self._check_length(inputs["input_ids"].shape[1]):
            return failure
        inputs = {name: values.to(input_device(self._model)) for name, values in inputs.items()}
        return float(self._label.of(self._model(**inputs).logits)[0])

    def _check_length(self, length: int) -> Failure | None:
        if length <= self._max_length:
            return None
        count = self._renderer.counted(length)
        return Failure(f"the text has {count} tokens, and the model takes {self._max_length}")


def _as_text(messages: Sequence[Message]) -> str:
    return "\n\n".join(str(message["content"]) for message in messages)
