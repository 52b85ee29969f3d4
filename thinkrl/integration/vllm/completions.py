"""What is asked of vLLM's completions route, and how its reply is read."""

import base64
import io
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from thinkrl.integration.vllm.adapters import ADAPTER_NAME
from thinkrl.integration.vllm.updates import Weights
from thinkrl.utils.errors import InputError


@dataclass(frozen=True)
class Prompt:
    """One sequence to continue. The defaults stored with the model are never used.

    Attributes:
        token_ids: The tokens so far.
        max_new_tokens: The most tokens in the completion.
        temperature: 0 is greedy. Otherwise from 0.01 to 2, which is what vLLM offers.
        top_p: Draw from the fewest tokens whose probabilities reach this sum.
        top_k: Draw from this many of the likeliest tokens. 0 is off.
        min_p: Leave out tokens that are less than this share as likely as the likeliest.
        repetition_penalty: Above 1, discourages tokens that have occurred.
        stop_tokens: The ids that end the completion. By default, the model's EOS.
        stop: Up to four strings that end it.
        seed: Makes the draw repeatable.
        group: Prompts with the same number go to the same server and engine. Without one, a prompt
            follows an earlier one that it equals or continues.
        with_experts: Ask for `Completion.routed_experts`.
    """

    token_ids: Sequence[int]
    _: KW_ONLY
    max_new_tokens: int = 256
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    stop_tokens: Sequence[int] | None = None
    stop: Sequence[str] = ()
    seed: int | None = None
    group: int | None = None
    with_experts: bool = False


@dataclass(frozen=True)
class Completion:
    """One completion.

    Attributes:
        token_ids: The new tokens, with the one that stopped it.
        logprobs: Theirs, in the distribution that they were drawn from: after temperature, min-p,
            top-k, top-p and the penalty.
        finish_reason: Why it ended.
        policy_version: The oldest weights that may have written it. None if this client has sent
            none.
        routed_experts: `[tokens - 1, layers, k]`: the experts chosen for each token of the prompt
            and the completion but the last. A dense layer holds zeros. None unless they were asked
            for, and the server runs with `--enable-return-routed-experts`.
    """

    token_ids: tuple[int, ...]
    logprobs: tuple[float, ...]
    finish_reason: Literal["stop", "length"]
    policy_version: int | None
    _: KW_ONLY
    routed_experts: NDArray[np.integer] | None = field(default=None, compare=False)


class _LogProbs(BaseModel):
    token_logprobs: tuple[float, ...]


class _Choice(BaseModel):
    finish_reason: str | None
    token_ids: tuple[int, ...] | None
    logprobs: _LogProbs | None
    routed_experts: str | None = None


class _Reply(BaseModel):
    """Most of a reply is a string and a dict for each token. Left out here, they are never made."""

    choices: tuple[_Choice]


def check_prompt(prompt: Prompt) -> None:
    """Refuse a prompt that vLLM would not complete as asked."""
    if not prompt.token_ids:
        raise InputError("A prompt needs at least one token.")
    # vLLM would raise a lower one to 0.01, and report log-probs at that.
    if prompt.temperature != 0 and not 0.01 <= prompt.temperature <= 2:
        raise InputError(
            f"vLLM cannot sample at temperature {prompt.temperature}. Use 0, or from 0.01 to 2."
        )


def request_body(prompt: Prompt, weights: Weights) -> dict[str, Any]:
    """Return the request for one prompt. The prompts of one request would share its seed."""
    return {
        **({"model": ADAPTER_NAME} if weights.has_adapter else {}),
        "prompt": list(prompt.token_ids),
        "max_tokens": prompt.max_new_tokens,
        "temperature": prompt.temperature,
        "top_p": prompt.top_p,
        "top_k": prompt.top_k,
        "min_p": prompt.min_p,
        "repetition_penalty": prompt.repetition_penalty,
        "seed": prompt.seed,
        "stop_token_ids": list(prompt.stop_tokens or ()),
        "ignore_eos": prompt.stop_tokens is not None,
        "stop": list(prompt.stop),
        "skip_special_tokens": False,
        "spaces_between_special_tokens": False,
        "logprobs": 0,
        **dict.fromkeys(("return_token_ids", "return_tokens_as_token_ids"), True),
        "cache_salt": weights.label,
        # A server that reports experts cannot be told not to, but it can leave out the prompt's.
        "routed_experts_prompt_start": 0 if prompt.with_experts else len(prompt.token_ids),
    }


def read_completion(prompt: Prompt, weights: Weights, content: bytes) -> Completion | None:
    """Return the completion in a reply, or None if it was aborted or cut short."""
    (choice,) = _Reply.model_validate_json(content).choices
    tokens, reason = choice.token_ids or (), choice.finish_reason
    is_full = reason == "length" and len(tokens) == prompt.max_new_tokens
    if choice.logprobs is None or not (is_full or reason == "stop"):
        return None
    experts = None
    if prompt.with_experts and choice.routed_experts:
        experts = np.load(io.BytesIO(base64.b64decode(choice.routed_experts)), allow_pickle=False)
    logprobs = choice.logprobs.token_logprobs
    return Completion(
        tokens, logprobs, "length" if is_full else "stop", weights.version, routed_experts=experts
    )
