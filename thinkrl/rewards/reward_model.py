"""The `reward_model` reward: the score of a sequence-classification model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import torch
from pydantic import NonNegativeInt, PositiveInt, validate_call

from thinkrl.data.prompt_format import prompt_format, reads_reasoning
from thinkrl.data.prompts import PromptRenderer
from thinkrl.data.records import Episode
from thinkrl.engine.layout import Meshes
from thinkrl.engine.ranks import ALONE, Ranks
from thinkrl.models.config import DeviceMap
from thinkrl.models.loading.devices import input_device
from thinkrl.models.loading.source import ModelSource
from thinkrl.models.policies.scalar import is_scalar_decoder
from thinkrl.rewards.base import Failure, Reward, Score, unless_failed
from thinkrl.rewards.labels import LabelScore
from thinkrl.rewards.scoring_model import Encoded, ScoringModel, as_text, open_source
from thinkrl.utils.errors import InputError


class RewardModelReward(Reward):
    """The score of a reward model: one that ThinkRL trained, or any sequence classifier.

    The model reads the text of the prompt and the completion with its own tokenizer: in its chat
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
        source = open_source(
            model, device=device, device_map=device_map, trust_remote_code=trust_remote_code
        )
        if source.head_kind == "language":
            raise InputError(
                f"'{model}' is not a sequence classifier. The reward_model algorithm trains one."
            )
        self._scorer, self._ranks = ScoringModel(source), ALONE
        self._label = LabelScore.choose(source, label, class_index, output)
        data = prompt_format(source.tokenizer, chat=chat)
        self._max_tokens = max_tokens_per_microbatch
        self._max_length = min(
            source.context_length or torch.inf, source.tokenizer.model_max_length
        )
        self._renderer = PromptRenderer(source.tokenizer, data, source.context_length, 0)

    def shard(self, meshes: Meshes, ranks: Ranks) -> ModelSource | None:
        """Load the model now with each rank holding a share, and return it, if that can be done.

        All ranks must then score the same episodes together. An encoder is small, and stays whole.

        :meta private:
        """
        if not self._scorer.shard(meshes, ranks):
            return None
        self._ranks = ranks
        return self._scorer.source

    @torch.no_grad()
    def score(self, episodes: Sequence[Episode]) -> Sequence[Score]:
        # A decoder with one score takes the fast path, where a group's prompt is read once.
        if is_scalar_decoder(self._scorer.model):
            texts = self._ranks.spread(self._encode_all, episodes, "scoring completions")
            return unless_failed(self._rate, texts)
        return [self._classify(episode) for episode in episodes]

    def _rate(self, texts: Sequence[Encoded]) -> list[float]:
        return self._label.of(self._scorer.logits(texts, self._max_tokens)[:, None]).tolist()

    def _encode_all(self, episodes: Sequence[Episode]) -> list[Encoded | Failure]:
        return [self._encode(episode) for episode in episodes]

    def _encode(self, episode: Episode) -> Encoded | Failure:
        renderer, columns = self._renderer, episode.task.row.columns
        turns = list(episode.replies)
        if reads_reasoning(renderer.tokenizer):
            whole = episode.opening + episode.completion
            turns = [*episode.turns[:-1], {**episode.turns[-1], "content": whole}]
        *context, last = renderer.as_messages([*episode.task.messages, *turns])
        if renderer.is_chat(columns["prompt"], {}):
            try:
                trace = renderer.chat.transcript(renderer.conversation([*context, last], columns))
            except InputError as error:
                return Failure(str(error).rstrip("."))
        else:
            trace = renderer.chat.text_trace(as_text(context), last["content"], keep_tail=True)
        # transformers reads a classifier at its last token that is not the pad token.
        token_ids = list(trace.token_ids)
        pad_token_id = self._scorer.model.config.get_text_config().pad_token_id
        while len(token_ids) > 2 and token_ids[-1] == pad_token_id:
            token_ids.pop()
        return self._check_length(len(token_ids)) or Encoded(token_ids, [len(token_ids) - 1])

    def _classify(self, episode: Episode) -> Score:
        model, tokenizer = self._scorer.model, self._renderer.tokenizer
        # transformers tells a decoder from an encoder only by the name of the head.
        if hasattr(model, "score"):
            if isinstance(text := self._encode(episode), Failure):
                return text
            inputs = {"input_ids": torch.tensor([text.token_ids])}
        else:
            *context, last = *episode.task.messages, *episode.replies
            pair = [as_text(context)], [last["content"]]
            inputs = tokenizer(*pair, return_tensors="pt", verbose=False)
        if failure := self._check_length(inputs["input_ids"].shape[1]):
            return failure
        inputs = {name: values.to(input_device(model)) for name, values in inputs.items()}
        return float(self._label.of(model(**inputs).logits)[0])

    def _check_length(self, length: int) -> Failure | None:
        if length <= self._max_length:
            return None
        count = self._renderer.counted(length)
        return Failure(f"the text has {count} tokens, and the model takes {self._max_length}")
