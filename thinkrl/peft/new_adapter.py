"""Adding the adapter that a `peft` section describes to a model."""

import math
import re
from collections import Counter
from dataclasses import fields
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from thinkrl.models.loading.pretrained_config import Head
from thinkrl.models.loading.source import ModelSource
from thinkrl.peft.config import ALL_LINEAR, PEFT_DEFAULT, PeftConfig
from thinkrl.peft.expert_targets import ExpertTargets
from thinkrl.utils.errors import InputError, first_line, suggest
from thinkrl.utils.tokenizer import new_token_ids

# peft keeps this list inside a function. Their fused kernels would bypass an adapter there.
_PEFT_REFUSES_OUT_PROJ = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")


def attach_new_adapter(
    model: PreTrainedModel, source: ModelSource, head: Head, config: PeftConfig, num_updates: int
) -> Any:
    """Wrap `model` in an untrained adapter. `load_for_training` describes the arguments."""
    import peft

    task_type = "CAUSAL_LM" if head == "language" else "SEQ_CLS"
    try:
        settings = _peft_config(config, task_type, num_updates)
        frozen = source.family.frozen_modules(model, source)
        experts = ExpertTargets(model, config, frozen)
        experts.apply(settings)
        if config.method == "ia3" and config.target_modules is None:
            _default_ia3_targets(model, settings)
        _check_modules_to_save(model, config)
        _train_new_tokens(model, settings, unseen_tokens(source))
        left_out = [*frozen, *experts.linear_routers, *_unadaptable_layers(model, config)]
        if names := "|".join(map(re.escape, left_out)):
            own = getattr(settings, "exclude_modules", None) or ()
            others = (
                [own] if isinstance(own, str) else [rf"(.*\.)?{re.escape(name)}" for name in own]
            )
            settings.exclude_modules = "|".join([rf"({names})(\..*)?", *others])
        return peft.get_peft_model(model, settings, revision=source.settings.revision).eval()
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"peft: {first_line(error)}") from error


def unseen_tokens(source: ModelSource) -> list[int]:
    """Return the tokens that the settings add, and whose embeddings must therefore be trained."""
    beyond = range(source.architecture.get_text_config().vocab_size, len(source.tokenizer))
    return sorted(
        {*new_token_ids(source.tokenizer), *(beyond if source.settings.tokenizer else ())}
    )


def _train_new_tokens(model: PreTrainedModel, settings: Any, tokens: list[int]) -> None:
    """Train just their rows of the embeddings and the head, unless those are trained whole."""
    if not tokens:
        return
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    whole = tuple(f".{name}" for name in settings.modules_to_save or ())
    ends = {name: m for name, m in model.named_modules() if m is embeddings or m is head}
    rest = [name for name in ends if not f".{name}".endswith(whole)]
    if len(rest) == 2 and head.weight is embeddings.weight:
        # peft then gives a tied head the same rows.
        settings.trainable_token_indices = tokens
    elif rest:
        settings.trainable_token_indices = dict.fromkeys(rest, tokens)


def _check_modules_to_save(model: PreTrainedModel, config: PeftConfig) -> None:
    """Peft passes over a name that matches nothing."""
    names = [name for name, _ in model.named_modules()]
    for wanted in config.modules_to_save or ():
        if not any(name.endswith(wanted) for name in names):
            leaves = {name.rpartition(".")[2] for name in names}
            hint = suggest(wanted, {leaf for leaf in leaves if leaf.isidentifier()})
            raise InputError(f"peft.modules_to_save: the model has no '{wanted}'. {hint}")


def _default_ia3_targets(model: PreTrainedModel, settings: Any) -> None:
    """Where peft lists none, take the paper's: keys, values and the MLP's inner activations."""
    from peft.utils import TRANSFORMERS_MODELS_TO_IA3_TARGET_MODULES_MAPPING as LISTED

    if model.config.model_type in LISTED:
        return
    linears = [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear)]
    targets = [name for name in linears if name.endswith((".k_proj", ".v_proj", ".down_proj"))]
    if not targets:
        known = ", ".join(sorted({name.rpartition(".")[2] for name in linears}))
        raise InputError(f"ia3 has no default layers here. Set peft.target_modules, from: {known}.")
    settings.target_modules = set(targets)
    settings.feedforward_modules = {name for name in targets if name.endswith(".down_proj")}


def _unadaptable_layers(model: PreTrainedModel, config: PeftConfig) -> list[str]:
    """Return the layers that no adapter gets, or refuse those of them that the config names."""
    if config.prefix_length:
        return []
    linears = {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear)}
    uses = Counter(layer.weight for layer in linears.values())
    # Two adapters could not be merged into one weight. A run goes on with those that it began with.
    is_new = config.checkpoint_tensors is None
    shared = [name for name, layer in linears.items() if is_new and uses[layer.weight] > 1]
    for target in config.target_names or ():
        if any(f".{name}".endswith(f".{target}") for name in shared):
            raise InputError(
                f"peft.target_modules: layers named '{target}' share one weight, so their "
                "adapters could not be exported. Remove the name."
            )
    if config.target_modules is None and model.config.model_type in _PEFT_REFUSES_OUT_PROJ:
        return shared + [name for name in linears if name.endswith(".out_proj")]
    return shared


def _peft_config(config: PeftConfig, task_type: str, num_updates: int) -> Any:
    import peft

    def make(kind: Any, **own: Any) -> Any:
        known = [field.name for field in fields(kind)]
        if name := min(config.options.keys() - known, default=None):
            raise InputError(
                f"peft.options: {kind.__name__} has no '{name}'. {suggest(name, known)}"
            )
        return kind(**{"task_type": task_type, **own, **config.options})

    if config.prefix_length:
        kind = peft.PrefixTuningConfig
        if config.method == "p_tuning":
            kind = peft.PromptEncoderConfig
        return make(kind, num_virtual_tokens=config.num_virtual_tokens)
    targets = list(config.target_names) if config.target_names else config.target_modules
    whole = {"modules_to_save": config.modules_to_save and list(config.modules_to_save)}
    if config.method == "ia3":
        feedforward = config.feedforward_modules and list(config.feedforward_modules)
        if targets and feedforward is None:
            feedforward = []
        return make(
            peft.IA3Config, target_modules=targets, feedforward_modules=feedforward, **whole
        )
    shared = {
        **whole,
        "target_modules": None if targets == PEFT_DEFAULT else targets or ALL_LINEAR,
        "lora_alpha": config.alpha or 2 * config.r,
    }
    if config.method != "adalora":
        return make(
            peft.LoraConfig,
            r=config.r,
            use_dora=config.method == "dora",
            use_rslora=config.use_rslora,
            **shared,
        )
    # Pruning needs the gradient of one earlier update.
    num_updates = max(2, num_updates)
    # The first tenth of the run has the full rank, and the last third the final one.
    return make(
        peft.AdaLoraConfig,
        target_r=config.r,
        init_r=config.initial_r or math.ceil(1.5 * config.r),
        orth_reg_weight=config.orthogonality_coef,
        total_step=num_updates,
        tinit=num_updates // 10,
        tfinal=num_updates // 3,
        deltaT=max(1, num_updates // 100),
        **shared,
    )
