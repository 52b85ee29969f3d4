"""Qwen2.5-Math-PRM (arXiv 2501.07301), read without the code that comes with it."""

from collections.abc import Sequence
from functools import cached_property

from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import PreTrainedModel, Qwen2Config, Qwen2Model, Qwen2PreTrainedModel

from thinkrl.data.config import DataConfig
from thinkrl.models.loading.quiet import without_bars
from thinkrl.models.loading.source import ModelSource
from thinkrl.rewards.scoring_model import Encoded
from thinkrl.rewards.steps.formats import Format, Prompt
from thinkrl.utils.errors import InputError, first_line

_TAG = "<extra_0>"
# Its authors' own.
_SYSTEM_PROMPT = "Please reason step by step, and put your final answer within \\boxed{}."


class QwenFormat(Format):
    """A chat whose completion has a tag after each step, where a head with two classes is read."""

    def __init__(self, source: ModelSource, data: DataConfig) -> None:
        system_prompt = data.system_prompt or _SYSTEM_PROMPT
        super().__init__(source, data.model_copy(update={"system_prompt": system_prompt}))
        if source.adapter_dir is not None:
            raise InputError(
                "an adapter cannot be applied to a Qwen PRM. Merge it with the tool that trained "
                "it, and name the result."
            )
        if _TAG not in (vocabulary := source.tokenizer.get_vocab()):
            raise InputError(f"its tokenizer lacks {_TAG}. Save the PRM's own tokenizer with it.")
        self._tag_id = vocabulary[_TAG]

    def encode(self, prompt: Prompt, steps: Sequence[str]) -> Encoded:
        token_ids, ends = list(self.renderer.encode_prompt(prompt).token_ids), []
        for step in steps:
            token_ids += self.encode_text(step.strip())
            ends.append(len(token_ids))
            token_ids.append(self._tag_id)
        return Encoded(token_ids, ends)

    @cached_property
    @without_bars()
    def model(self) -> PreTrainedModel:
        source = self.source
        try:
            model, report = _QwenPRM.from_pretrained(
                source.location,
                num_labels=1,
                dtype=source.compute_dtype,
                device_map=source.settings.device_map,
                use_safetensors=True,
                use_kernels=False,
                output_loading_info=True,
            )
        except (OSError, ValueError, SafetensorError) as error:
            raise InputError(
                f"{source.key}: could not load '{source.location}' as a Qwen PRM with safetensors "
                f"weights: {first_line(error)}"
            ) from error
        if missing := report["missing_keys"]:
            raise InputError(
                f"{source.key}: '{source.location}' lacks {min(missing)}, which would be random. "
                "Name a whole Qwen PRM."
            )
        model.score.float()
        return (model.to(source.device) if source.settings.device_map is None else model).eval()


class _LogOdds(nn.Module):
    def forward(self, logits: Tensor) -> Tensor:
        """A softmax over two classes is the sigmoid of their difference."""
        return logits[:, 1:] - logits[:, :1]


class _QwenPRM(Qwen2PreTrainedModel):  # type: ignore[misc]
    """The published layout, with one output so that `ScalarPolicy` can read it."""

    def __init__(self, config: Qwen2Config) -> None:
        super().__init__(config)
        width = config.hidden_size
        self.model = Qwen2Model(config)
        self.score = nn.Sequential(
            nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 2), _LogOdds()
        )
        self.post_init()
