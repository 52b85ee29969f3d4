"""The `config.json` of an Ouro checkpoint."""

from typing import Any

from transformers import LlamaConfig

from thinkrl.models.looped.config import ExitRule, LoopedConfig


class OuroConfig(LlamaConfig):  # type: ignore[misc]
    """Llama's settings, and those of the loop. The defaults are Ouro-1.4B's.

    Attributes:
        total_ut_steps: How many times the layers run.
        early_exit_step: Always exit after this loop, counted from 0.
        early_exit_threshold: Otherwise, if this is below 1, exit after the first loop by which the
            exit distribution adds up to it.
        use_weighted_exit: Otherwise, average the loops' logits under that distribution.
    """

    model_type = "ouro"
    default_theta = 1e6

    vocab_size: int = 49152
    hidden_size: int = 2048
    intermediate_size: int = 5632
    num_hidden_layers: int = 24
    num_attention_heads: int = 16
    max_position_embeddings: int = 65536
    total_ut_steps: int = 4
    early_exit_step: int | None = None
    early_exit_threshold: float | None = 1.0
    use_weighted_exit: bool = False

    def __post_init__(self, **kwargs: Any) -> None:
        layer_types = set(kwargs.pop("layer_types", None) or ())
        if kwargs.pop("use_sliding_window", False) or layer_types - {"full_attention"}:
            raise ValueError("Ouro runs only with full attention, as its public checkpoints do.")
        # An unused window would still shorten the cache, and the code is not saved with the model.
        for key in ("sliding_window", "max_window_layers", "auto_map"):
            kwargs.pop(key, None)
        if not 1 <= self.depth <= self.total_ut_steps:
            raise ValueError("total_ut_steps must be at least 1, and above any early_exit_step.")
        super().__post_init__(**kwargs)

    @property
    def depth(self) -> int:
        """The loops that run. Those after a fixed exit could change nothing."""
        return self.total_ut_steps if self.early_exit_step is None else self.early_exit_step + 1

    @property
    def exit_rule(self) -> ExitRule:
        """What a token is predicted from. See `LoopedConfig.exit`."""
        if self.early_exit_step is not None:
            return "last"
        # A saturated gate can reach 1 early by rounding, so 1 stands for the last loop.
        if self.early_exit_threshold is not None and self.early_exit_threshold < 1:
            return self.early_exit_threshold
        return "weighted" if self.use_weighted_exit else "last"

    def follow(self, settings: LoopedConfig) -> None:
        """Take on the depth and the exit rule, where `settings` give them."""
        depth, rule = settings.depth or self.depth, settings.exit or self.exit_rule
        self.total_ut_steps, self.early_exit_step = depth, None
        self.early_exit_threshold = 1.0 if isinstance(rule, str) else rule
        self.use_weighted_exit = rule == "weighted"
