"""The `prm` step scorer: a process reward model in this process."""

import math
import threading
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import PositiveInt, validate_call

from thinkrl.data.config import DataConfig
from thinkrl.data.prompt_format import prompt_format
from thinkrl.models.config import DeviceMap
from thinkrl.models.loading.source import ModelSource
from thinkrl.peft.adapters import usable_length
from thinkrl.rewards.base import Failure, unless_failed
from thinkrl.rewards.scoring_model import Encoded, open_source
from thinkrl.rewards.steps.base import Solution, StepScorer
from thinkrl.rewards.steps.formats import Format, TagFormat
from thinkrl.rewards.steps.qwen import QwenFormat
from thinkrl.utils.errors import InputError


class PRMStepScorer(StepScorer):
    """The probability that a process reward model gives each step of being right.

    It reads the row's question and the steps with its own tokenizer, and a prefix that solutions
    share once in a pass. Text that is too long is a failure. Threads take turns.

    Args:
        model: A hub id or a folder: what the `prm` algorithm saved, or a public PRM.
        format: The tags that a language model was trained on. Other PRMs are recognised.
        system_prompt: As in `data`. By default, what the `prm` algorithm trained it with.
        chat: Likewise.
        chat_template_options: Likewise.
        device: A torch device.
        device_map: Spreads a large model over several devices, as `model.device_map` does.
        max_tokens_per_microbatch: The most tokens in one forward pass.
    """

    @validate_call
    def __init__(
        self,
        *,
        model: str | Path,
        format: Literal["math_shepherd", "openr"] | None = None,
        system_prompt: str | None = None,
        chat: bool | None = None,
        chat_template_options: dict[str, Any] | None = None,
        device: str = "auto",
        device_map: DeviceMap | None = None,
        max_tokens_per_microbatch: PositiveInt = 4096,
    ) -> None:
        if format is not None and (chat or chat_template_options):
            raise InputError(f"the {format} format is plain text. Remove the chat options.")
        source = open_source(model, device=device, device_map=device_map)
        data = prompt_format(
            source.tokenizer,
            system_prompt=system_prompt,
            chat=chat,
            chat_template_options=chat_template_options,
        )
        self._format = _choose_format(source, data, format)
        # The verdict that follows a tag takes a position too.
        self._max_length = (usable_length(source) or math.inf) - (format is not None)
        self._max_tokens = max_tokens_per_microbatch
        self._lock = threading.Lock()

    def score(self, solutions: Sequence[Solution]) -> list[list[float] | Failure]:
        with self._lock:
            return unless_failed(self._rate, [self._encode(solution) for solution in solutions])

    def _rate(self, texts: Sequence[Encoded]) -> Iterator[list[float] | Failure]:
        wanted = [text for text in texts if text.ends]
        logits = self._format.logits(wanted, self._max_tokens) if wanted else torch.empty(0)
        scores = iter(logits.double().sigmoid().tolist())
        for text in texts:
            own = list(islice(scores, len(text.ends)))
            yield own if all(map(math.isfinite, own)) else Failure("the PRM's output is not finite")

    def _encode(self, solution: Solution) -> Encoded | Failure:
        token_ids, ends = self._format.encode(solution.task.row.columns["prompt"], solution.steps)
        if len(token_ids) > self._max_length:
            return Failure(
                f"the text has {len(token_ids)} tokens, and the PRM takes {self._max_length}"
            )
        return Encoded(token_ids, ends[solution.start :])


def _choose_format(source: ModelSource, data: DataConfig, name: str | None) -> Format:
    is_qwen = "Qwen2ForProcessRewardModel" in (source.architecture.architectures or ())
    model = source.settings.name
    if source.head_kind == "language" and not is_qwen:
        if name is None:
            raise InputError(
                f"'{model}' is a language model. If it is a PRM that reads tags, set format to "
                "math_shepherd or openr. Otherwise, train one with the prm algorithm."
            )
        return TagFormat(source, data, name)
    if name is not None:
        raise InputError(f"'{model}' has a head of its own, so it takes no format. Remove it.")
    if is_qwen:
        return QwenFormat(source, data)
    if source.head_kind == "classifier" and source.architecture.num_labels != 1:
        raise InputError(f"'{model}' has several classes. Train a PRM with the prm algorithm.")
    return Format(source, data)
