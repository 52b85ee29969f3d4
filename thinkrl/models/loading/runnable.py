"""Changing the settings of a loaded model under which a library's own code would fail."""

from contextlib import AbstractContextManager

from transformers import PreTrainedConfig, PreTrainedModel

from thinkrl.models.experts.finding import find_experts, stacked_weights, takes_choices
from thinkrl.models.experts.weights import suits_grouped_mm
from thinkrl.models.patching import overridden

# As the config stores them.
_EXTRA_OUTPUTS = ("output_router_logits", "output_hidden_states", "_output_attentions")


def make_runnable(model: PreTrainedModel) -> None:
    """Let any valid checkpoint run and train, for good. What the model computes stays the same."""
    for config in configs_of(model):
        # Most models read their own trunk's output by name.
        config.return_dict = True
        # Other kernels give no attention weights, and saving refuses a config that asks for them.
        if config._attn_implementation != "eager":
            config.output_attentions = False
    experts = filter(takes_choices, find_experts(model).values())
    if not all(suits_grouped_mm(w) for module in experts for w in stacked_weights(module).values()):
        # transformers' default kernel would fail on them, so it loops over the experts instead.
        model.set_experts_implementation("eager")
    for module in model.modules():
        # On such CPUs, bitsandbytes would repack a layer into a form that has no backward pass.
        if getattr(module, "support_avx512bf16_for_cpu", False):
            module.support_avx512bf16_for_cpu = False


def configs_of(model: PreTrainedModel) -> list[PreTrainedConfig]:
    """Return a model's config, and then those of its parts."""
    configs = [model.config]
    for config in configs:
        configs += [part for part in vars(config).values() if isinstance(part, PreTrainedConfig)]
    return configs


def extra_outputs_off(model: PreTrainedModel) -> AbstractContextManager[None]:
    """Keep the passes in the block from collecting every layer's states, attention or routing.

    They would take memory, and a model that has the routers' logits computes a loss from them,
    which fails wherever the attention mask also covers cached tokens.
    """
    return overridden(
        (config, key, False)
        for config in configs_of(model)
        for key in _EXTRA_OUTPUTS
        if vars(config).get(key)
    )
