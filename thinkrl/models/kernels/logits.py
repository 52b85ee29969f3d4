"""Finding out what a model does around its output head: scaling, capping or trimming the logits."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from thinkrl.models.kernels.head import LogitTransform

_TINY, _HUGE = 2.0**-20, 2.0**40


@torch.no_grad()
def find_logit_transform(model: PreTrainedModel, device: torch.device) -> LogitTransform | None:
    """Return what the model does around its head, or None if `LogitTransform` cannot express it.

    The head's output is replaced by values of every size, so a cap shows whatever the weights.

    Args:
        model: A language model, without peft's wrapper.
        device: Where its inputs go.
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

    with ExitStack() as hooks:
        hooks.enter_context(model.base_model.register_forward_hook(after_trunk))
        hooks.enter_context(head.register_forward_hook(after_head))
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
