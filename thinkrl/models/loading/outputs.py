"""The settings of a saved config that change what a forward pass returns, and nothing else."""

from collections.abc import Iterator
from contextlib import contextmanager

from transformers import PreTrainedConfig, PreTrainedModel

# As the config stores them.
_EXTRA_OUTPUTS = ("output_router_logits", "output_hidden_states", "_output_attentions")


def configs_of(model: PreTrainedModel) -> list[PreTrainedConfig]:
    """Return a model's config, and then those of its parts."""
    configs = [model.config]
    for config in configs:
        configs += [part for part in vars(config).values() if isinstance(part, PreTrainedConfig)]
    return configs


def drop_unusable_outputs(model: PreTrainedModel) -> None:
    """Undo, for good, the settings that transformers loads but cannot then work with."""
    for config in configs_of(model):
        # Most models read their own trunk's output by name.
        config.return_dict = True
        # Other kernels give no attention weights, and saving refuses a config that asks for them.
        if config._attn_implementation != "eager":
            config.output_attentions = False


@contextmanager
def extra_outputs_off(model: PreTrainedModel) -> Iterator[None]:
    """Keep the passes in the block from collecting every layer's states, attention or routing.

    They would take memory, and a model that has the routers' logits computes a loss from them,
    which fails wherever the attention mask also covers cached tokens.
    """
    asked = [
        (settings, key, settings[key])
        for settings in (config.__dict__ for config in configs_of(model))
        for key in _EXTRA_OUTPUTS
        if settings.get(key)
    ]
    for settings, key, _ in asked:
        settings[key] = False
    try:
        yield
    finally:
        for settings, key, value in asked:
            settings[key] = value
