"""How each kind of process reward model is given a solution, and where its scores are read."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from thinkrl.data.batch import Batch
from thinkrl.data.config import DataConfig
from thinkrl.data.prompts import PromptRenderer
from thinkrl.data.records import Message, Trace
from thinkrl.data.steps import MATH_SHEPHERD_TAG, OPENR_TAG, encode_steps
from thinkrl.models.loading.source import ModelSource
from thinkrl.models.policies.causal import CausalPolicy
from thinkrl.models.policies.scalar import ScalarPolicy
from thinkrl.peft.adapters import load_for_inference
from thinkrl.utils.errors import InputError
from thinkrl.utils.tokenizer import encode

Prompt = str | list[Message]

_TAGS = {"math_shepherd": (f" {MATH_SHEPHERD_TAG}", "\n"), "openr": (f" {OPENR_TAG}", " ")}
"""For each format of a language model: what ends a step, and what comes before the next."""


class Encoded(NamedTuple):
    """A solution's tokens, and the position at which each step's score is read."""

    token_ids: list[int]
    ends: list[int]


class Format(ABC):
    """A kind of PRM. Its weights load at the first call of `logits`.

    Args:
        source: The model.
        data: How its questions are rendered.
    """

    def __init__(self, source: ModelSource, data: DataConfig) -> None:
        self.source = source
        self.renderer = PromptRenderer(source.tokenizer, data, None, 0)

    @abstractmethod
    def encode(self, prompt: Prompt, steps: Sequence[str]) -> Encoded:
        """Build the input from ids, so that there is one position for each step."""

    @abstractmethod
    def logits(self, solutions: Sequence[Encoded], max_tokens: int) -> Tensor:
        """Return `[N]`: the log-odds that the step is right, at each of the `ends` in order."""


class ScalarFormat(Format):
    """What the `prm` algorithm trains: one output, read at the last token of each step."""

    def encode(self, prompt: Prompt, steps: Sequence[str]) -> Encoded:
        prompt_ids = self.renderer.encode_prompt(prompt).token_ids
        return Encoded(*encode_steps(self.source.tokenizer, prompt_ids, steps))

    def logits(self, solutions: Sequence[Encoded], max_tokens: int) -> Tensor:
        batch = Batch.from_traces([_marked(*solution) for solution in solutions])
        scores = self._policy.score_in_parts(batch, max_tokens, ("rewards",))
        return scores.rewards[batch["loss_mask"]]

    def load(self) -> PreTrainedModel:
        """Load a decoder with one score."""
        return load_for_inference(self.source, self.source.head_kind)

    @cached_property
    def _policy(self) -> ScalarPolicy:
        return ScalarPolicy(self.load())


class TagFormat(Format):
    """A language model that predicts + or - after a tag, as in Math-Shepherd (arXiv 2312.08935).

    Args:
        source: The model.
        data: How its questions are rendered.
        name: A key of `_TAGS`.
    """

    def __init__(self, source: ModelSource, data: DataConfig, name: str) -> None:
        super().__init__(source, data)
        self._tag, self._separator = _TAGS[name]
        tokens = {text: self._encode_after("a", text) for text in (self._tag, " +", " -")}
        for text, token_ids in tokens.items():
            if len(token_ids) != 1 or token_ids == [source.tokenizer.unk_token_id]:
                raise InputError(
                    f"the {name} format needs {text!r} to be one token, and in this model's "
                    "tokenizer it is not. Check the model and its format."
                )
        self._tag_id, *self._verdict_ids = (token_ids[0] for token_ids in tokens.values())

    def encode(self, prompt: Prompt, steps: Sequence[str]) -> Encoded:
        question = "\n\n".join(str(m["content"]) for m in self.renderer.as_messages(prompt))
        token_ids, ends = [], []
        for number, step in enumerate(steps):
            if number == 0:
                token_ids += encode(self.source.tokenizer, f"{question} {step.strip()}")
            else:
                token_ids += self._encode_after(f"a{self._tag}", self._separator + step.strip())
            ends.append(len(token_ids))
            token_ids.append(self._tag_id)
        return Encoded(token_ids, ends)

    def logits(self, solutions: Sequence[Encoded], max_tokens: int) -> Tensor:
        """See `Format.logits`. Each verdict is a row, and rows share all that comes before."""
        prefixes = [tuple(token_ids[: end + 1]) for token_ids, ends in solutions for end in ends]
        index = {prefix: number for number, prefix in enumerate(dict.fromkeys(prefixes))}
        batch = Batch.from_traces(
            [_marked((*p, verdict), [len(p)]) for p in index for verdict in self._verdict_ids]
        )
        logprobs = self._policy.score_in_parts(batch, max_tokens).logprobs[batch["loss_mask"]]
        return (logprobs[::2] - logprobs[1::2])[torch.tensor([index[p] for p in prefixes])]

    @cached_property
    def _policy(self) -> CausalPolicy:
        return CausalPolicy(load_for_inference(self.source))

    def _encode_after(self, context: str, text: str) -> list[int]:
        """SentencePiece would put a space before `text` if it came first."""
        alone, before, both = (
            self.source.tokenizer.encode(
                part, add_special_tokens=False, split_special_tokens=True, verbose=False
            )
            for part in (text, context, context + text)
        )
        return list(both[len(before) :] if both[: len(before)] == before else alone)


def _marked(token_ids: Sequence[int], positions: Sequence[int]) -> Trace:
    marked = set(positions)
    return Trace(tuple(token_ids), tuple(t in marked for t in range(len(token_ids))))
