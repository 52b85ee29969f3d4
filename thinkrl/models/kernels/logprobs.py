"""Log-probs under any language model's head, on either path, without `[tokens, vocabulary]`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from thinkrl.models.kernels.head import (
    LinearHead,
    LogitTransform,
    at_least_float32,
    chunked_logprobs,
)
from thinkrl.models.kernels.truncation import WHOLE, Truncation
from thinkrl.models.patching import checkpointed
from thinkrl.models.policies.base import Quantity

Name = TypeVar("Name", bound=str)

_TINY, _HUGE = 2.0**-20, 2.0**40
# Logits held at a time. Each chunk of tokens reads the whole head, so it should not be small.
_CPU_CHUNK, _GPU_CHUNK = 2**24, 2**26


@torch.no_grad()
def find_logit_transform(model: PreTrainedModel, device: torch.device) -> LogitTransform | None:
    """Return what the model does around its head, or None if `LogitTransform` cannot express it.

    The head's output is replaced by values of every size, so a cap shows whatever the weights.
    `model` is without peft's wrapper, and `device` is where its inputs go.
    """
    head, seen = model.get_output_embeddings(), dict[str, Tensor]()
    if head is None:
        return None

    def after_trunk(_: nn.Module, __: Any, output: Any) -> None:
        seen["trunk"] = output[0]

    def after_head(_: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        ramp = torch.linspace(-60, 60, output.shape[-1], device=output.device)
        values = torch.stack([torch.full_like(ramp, _TINY), torch.full_like(ramp, _HUGE), ramp])
        seen["input"], seen["output"] = inputs[0], values.expand(output.shape)
        return seen["output"].clone()

    with (
        model.base_model.register_forward_hook(after_trunk),
        head.register_forward_hook(after_head),
    ):
        token_ids = torch.arange(3, device=device)[None]
        logits = model(input_ids=token_ids, use_cache=False, return_dict=True).logits
    if "output" not in seen or logits.shape[:-1] != seen["output"].shape[:-1]:
        return None
    scale, largest = float(logits[0, 0, 0]) / _TINY, float(logits[0, 1, 0])
    transform = LogitTransform(
        input_scale=_ratio(seen["input"], seen.get("trunk")),
        scale=scale,
        softcap=largest if largest < scale * _HUGE / 2 else None,
        vocab_size=logits.shape[-1],
    )
    expected = transform(seen["output"]).to(logits.device)
    is_same = expected.shape == logits.shape and expected.allclose(logits.float(), 1e-5, 0)
    return transform if is_same else None


def _ratio(head_input: Tensor, trunk_output: Tensor | None) -> float:
    """Whether one really is a multiple of the other is left to the fast path's probe."""
    if trunk_output is None or trunk_output.shape != head_input.shape:
        return 1.0
    scaled, plain = (states.double().flatten().cpu() for states in (head_input, trunk_output))
    return 1.0 if scaled.equal(plain) else float(scaled @ plain / (plain @ plain))


@dataclass(frozen=True)
class OutputHead:
    """What turns a model's last hidden states into logits.

    Attributes:
        model: The model, without peft's wrapper.
        transform: What it does around its head. Without one, only the model can make its logits.
        linear: The head's weights, unless it is more than a matmul, as under an adapter.
        is_copy: Whether those are whole copies, for use where the model's own may be sharded.
    """

    model: PreTrainedModel
    transform: LogitTransform | None
    linear: LinearHead | None
    is_copy: bool = False

    @classmethod
    def of(
        cls, model: PreTrainedModel, transform: LogitTransform | None, device: torch.device
    ) -> "OutputHead":
        """Describe a model's head, for hidden states that are on `device`."""
        head = model.get_output_embeddings()
        if transform and type(head) is nn.Linear and head.weight.device == device:
            return cls(model, transform, LinearHead(head.weight, head.bias, transform))
        return cls(model, transform, None)

    @property
    def vocab_size(self) -> int:
        """The number of logits."""
        declared: int = self.model.config.get_text_config().vocab_size
        return (self.transform and self.transform.vocab_size) or declared

    def logits(self, hidden: Tensor) -> Tensor:
        """Return `[N, vocabulary]`."""
        if self.transform is None:
            return _own_logits(self.model, hidden)
        if self.linear is None or not self.is_copy:
            return self.transform(self.model.get_output_embeddings()(hidden))
        weight, bias, _ = self.linear
        with torch.autocast(hidden.device.type, enabled=False):
            offset = None if bias is None else bias.to(hidden)
            return self.transform(nn.functional.linear(hidden, weight.to(hidden), offset))

    def by_tokens(
        self, read: Callable[[Tensor, Tensor], dict[Name, Tensor]], hidden: Tensor, beside: Tensor
    ) -> dict[Name, Tensor]:
        """Call `read` on a few tokens' logits and their entries of `beside`, and join the results.

        The backward pass computes the logits again.
        """
        size = max(1, (_CPU_CHUNK if hidden.is_cpu else _GPU_CHUNK) // self.vocab_size)
        run = checkpointed(lambda h, b: read(self.logits(h), b), self.model, self.model.config)
        chunks = list(map(run, hidden.split(size), beside.split(size)))
        return {name: torch.cat([chunk[name] for chunk in chunks]) for name in chunks[0]}


def token_logprobs(
    model: PreTrainedModel,
    transform: LogitTransform | None,
    hidden: Tensor,
    targets: Tensor,
    temperature: float,
    want: Sequence[Quantity] = (),
    truncation: Truncation = WHOLE,
) -> dict[Quantity, Tensor]:
    """Return `logprobs` `[N]` of `targets`, and any wanted `entropy`, from the head's inputs.

    A linear head goes in slices of the vocabulary. Any other takes a few tokens at a time, and so
    does a truncation, which must see all of a token's logits. The first two arguments are those of
    `OutputHead`.
    """
    head = OutputHead.of(model, transform, hidden.device)
    if transform is None or head.linear is None or truncation.is_on:
        read = partial(
            logprobs_from_logits, temperature=temperature, want=want, truncation=truncation
        )
        return head.by_tokens(read, hidden, targets)
    logprobs, entropy = chunked_logprobs(
        hidden,
        model.get_output_embeddings(),
        targets,
        temperature,
        transform=transform,
        with_entropy="entropy" in want,
    )
    return {"logprobs": logprobs} if entropy is None else {"logprobs": logprobs, "entropy": entropy}


def _own_logits(model: PreTrainedModel, hidden: Tensor) -> Tensor:
    """Run the model on one token, and swap that token's state for these at the head."""
    token = torch.zeros(1, 1, dtype=torch.long, device=hidden.device)
    with model.get_output_embeddings().register_forward_pre_hook(lambda *_: hidden[None]):
        logits: Tensor = model(input_ids=token, use_cache=False, return_dict=True).logits[0]
    return logits


def logprobs_from_logits(
    logits: Tensor,
    targets: Tensor,
    temperature: float,
    want: Sequence[Quantity],
    truncation: Truncation = WHOLE,
) -> dict[Quantity, Tensor]:
    """Return what `token_logprobs` does, from `[N, vocabulary]`."""
    scaled = at_least_float32(logits.to(targets.device)) / temperature
    logprobs = truncation(scaled, targets).log_softmax(-1)
    chosen = logprobs.gather(1, targets[:, None])[:, 0]
    if "entropy" not in want:
        return {"logprobs": chosen}
    # A token that the model rules out has minus infinity.
    entropy = -(logprobs.exp() * logprobs.masked_fill(logprobs.isneginf(), 0)).sum(-1)
    return {"logprobs": chosen, "entropy": entropy}
