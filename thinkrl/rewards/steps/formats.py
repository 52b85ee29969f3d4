"""How each kind of process reward model is given a solution, and where its scores are read."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from thinkrl.data.config import DataConfig
from thinkrl.data.prompts import PromptRenderer
from thinkrl.data.records import Message
from thinkrl.data.steps import MATH_SHEPHERD_TAG, OPENR_TAG, encode_steps
from thinkrl.models.loading.source import ModelSource
from thinkrl.models.policies.causal import CausalPolicy
from thinkrl.rewards.scoring_model import Encoded, ScoringModel, as_batch, as_text
from thinkrl.utils.errors import InputError
from thinkrl.utils.tokenizer import encode

Prompt = str | list[Message]

_TAGS = {"math_shepherd": (f" {MATH_SHEPHERD_TAG}", "\n"), "openr": (f" {OPENR_TAG}", " ")}
"""For each format of a language model: what ends a step, and what comes before the next."""


class Format(ScoringModel):
    """What the `prm` algorithm trains: the log-odds that a step is right, at its last token.

    Args:
        source: The model.
        data: How its questions are rendered.
    """

    def __init__(self, source: ModelSource, data: DataConfig) -> None:
        super().__init__(source)
        self.renderer = PromptRenderer(source.tokenizer, data, None, 0)

    def encode(self, prompt: Prompt, steps: Sequence[str]) -> Encoded:
        """Build the input from ids, so that there is one position for each step."""
        prompt_ids = self.renderer.encode_prompt(prompt).token_ids
        return Encoded(*encode_steps(self.source.tokenizer, prompt_ids, steps))

    def encode_text(self, text: str) -> list[int]:
        """Return the tokens of a text, in which nothing is taken for a special token."""
        options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
        return list(self.source.tokenizer.encode(text, **options))


class TagFormat(Format):
    """A language model that predicts + or - after a tag, as in Math-Shepherd (arXiv 2312.08935).

    Its `name` is a key of `_TAGS`.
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
        question = as_text(self.renderer.as_messages(prompt))
        token_ids, ends = [], []
        for number, step in enumerate(steps):
            if number == 0:
                token_ids += encode(self.source.tokenizer, f"{question} {step.strip()}")
            else:
                token_ids += self._encode_after(f"a{self._tag}", self._separator + step.strip())
            ends.append(len(token_ids))
            token_ids.append(self._tag_id)
        return Encoded(token_ids, ends)

    def logits(self, texts: Sequence[Encoded], max_tokens: int) -> Tensor:
        """Each verdict is a row, and rows share all that comes before."""
        prefixes = [tuple(token_ids[: end + 1]) for token_ids, ends in texts for end in ends]
        index = {prefix: number for number, prefix in enumerate(dict.fromkeys(prefixes))}
        batch = as_batch([Encoded((*p, v), [len(p)]) for p in index for v in self._verdict_ids])
        logprobs = self._causal.score_in_parts(batch, max_tokens).logprobs[batch["loss_mask"]]
        return (logprobs[::2] - logprobs[1::2])[torch.tensor([index[p] for p in prefixes])]

    @cached_property
    def _causal(self) -> CausalPolicy:
        return CausalPolicy(self.model)

    def _encode_after(self, context: str, text: str) -> list[int]:
        """SentencePiece would put a space before `text` if it came first."""
        alone, before, both = map(self.encode_text, (text, context, context + text))
        return both[len(before) :] if both[: len(before)] == before else alone
