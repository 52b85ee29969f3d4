"""Looped models as a family."""

from collections.abc import Mapping, Set
from pathlib import Path
from typing import Any, ClassVar

from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from thinkrl.models.config import LoopedConfig
from thinkrl.models.family import Family, Feature
from thinkrl.models.loading.pretrained_config import ModelInfo
from thinkrl.models.looped.ouro import OuroConfig
from thinkrl.models.looped.policy import ADAPTER_SETTINGS, LoopedPolicy
from thinkrl.models.policies.base import Policy
from thinkrl.utils.errors import InputError

_TURN_START, _TURN_END = "<|im_start|>", "<|im_end|>"
_THINKING_SWITCH = (
    "{% if add_generation_prompt and enable_thinking is defined and enable_thinking %}"
    "{{ '<think>\\n' }}{% endif %}"
)


class LoopedFamily(Family):
    """Causal models whose layers run several times for each token."""

    name = "looped"
    supports: ClassVar[Set[Feature]] = {
        "critic",
        "environment",
        "mismatch_correction",
        "scalar_head",
        "sharding",
        "step_scorer",
        "teacher",
        "thinking_budget",
        "tree_search",
        "virtual_tokens",
        "written_answers",
    }
    refuses: ClassVar[Mapping[Feature, str]] = {
        **Family.refuses,
        "vllm": "vLLM dropped Ouro after version 0.26. Set rollout.sampler=local.",
        "model_parallel": "its loops cannot be divided between ranks. Remove the key.",
    }

    @classmethod
    def accepts(cls, architecture: PreTrainedConfig) -> bool:
        return isinstance(architecture, OuroConfig)

    def settle(self, source: ModelInfo) -> None:
        """Apply `model.looped`, and repair the token ids and the template of public checkpoints."""
        for settings in (_adapter_settings(source.adapter_dir), source.settings.looped):
            if settings is not None:
                source.architecture.follow(settings)
        _correct_token_ids(source.architecture, source.tokenizer)
        template = source.tokenizer.chat_template
        if isinstance(template, str) and "enable_thinking" not in template:
            # Jinja drops a newline only at the very end of a template.
            source.tokenizer.chat_template = template.removesuffix("\n") + _THINKING_SWITCH

    def make_policy(
        self, model: PreTrainedModel, source: ModelInfo | None = None, **options: Any
    ) -> LoopedPolicy:
        return LoopedPolicy(model, **options)


def require_loops(model: ModelInfo | Policy, algorithm: str, instead: str) -> int:
    """Return a looped model's depth. For another model, suggest the algorithm `instead`."""
    if isinstance(model, LoopedPolicy):
        return model.depth
    if not isinstance(model, Policy) and LoopedFamily.accepts(model.architecture):
        return int(model.architecture.depth)
    name = "this model" if isinstance(model, Policy) else model.settings.name
    raise InputError(
        f"algorithm.name={algorithm} trains each loop of a looped model such as Ouro, but {name} "
        f"has no loops. Use {instead}."
    )


def _correct_token_ids(architecture: OuroConfig, tokenizer: PreTrainedTokenizerBase) -> None:
    """Public checkpoints give <|endoftext|> as BOS, EOS and pad alike, so that no turn ends."""
    if not {_TURN_START, _TURN_END} <= tokenizer.get_vocab().keys():
        return
    if tokenizer.bos_token == tokenizer.eos_token:
        tokenizer.bos_token, tokenizer.eos_token = _TURN_START, _TURN_END
    for key in ("bos_token_id", "eos_token_id", "pad_token_id"):
        setattr(architecture, key, getattr(tokenizer, key))


def _adapter_settings(adapter_dir: Path | None) -> LoopedConfig | None:
    if adapter_dir is None or not (file := adapter_dir / ADAPTER_SETTINGS).is_file():
        return None
    try:
        return LoopedConfig.model_validate_json(file.read_bytes())
    except ValueError as error:
        raise InputError(f"{file} is damaged. Remove it, and set model.looped.") from error
