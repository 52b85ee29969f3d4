"""From the settings to an optimiser, and the size of the state that it will make."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from thinkrl.engine.config import BUILT_IN_OPTIMIZERS, OptimizerChoice, OptimizerConfig
from thinkrl.engine.optimizers.adamw import ChunkedAdamW, Group, has_fused_adamw
from thinkrl.engine.optimizers.imported import ImportedOptimizer, rehearse
from thinkrl.engine.optimizers.muon import MuonWithAdamW, hidden_matrices, muon_options
from thinkrl.engine.optimizers.precision import rounded_weights
from thinkrl.utils.tensors import tensors_in


@dataclass(frozen=True)
class OptimizerFactory:
    """All that decides how a gradient becomes an update.

    Attributes:
        config: The hyperparameters, from the `algorithm` section.
        choice: The `optimizer` section.
        seed: Decides any stochastic rounding. It is the same on all ranks.
    """

    config: OptimizerConfig
    choice: OptimizerChoice = field(default_factory=OptimizerChoice)
    seed: int = 0

    def check(self, device: torch.device) -> None:
        """Raise an `InputError` for settings that the optimiser would refuse or ignore."""
        if self.choice.name == "muon":
            rehearse(torch.optim.Muon, muon_options(self.choice), "muon")
        elif self.choice.name not in BUILT_IN_OPTIMIZERS:
            ImportedOptimizer(self.choice, self.config).rehearse(device)

    def build(self, groups: Sequence[Group], modules: Sequence[nn.Module]) -> Optimizer:
        """Return the optimiser of `groups`, whose weights are those of `modules`."""
        config, choice = self.config, self.choice
        if choice.is_default:
            return torch.optim.AdamW(
                groups,
                betas=config.adam_betas,
                eps=config.adam_eps,
                weight_decay=config.weight_decay,
                fused=all(has_fused_adamw(w.device) for group in groups for w in group["params"]),
            )
        if choice.name not in BUILT_IN_OPTIMIZERS:
            return ImportedOptimizer(choice, config).build(groups)
        arguments = (groups, config, choice, rounded_weights(choice, modules), self.seed)
        if choice.name == "muon":
            return MuonWithAdamW(*arguments, matrices=hidden_matrices(modules))
        return ChunkedAdamW(*arguments)

    def state_bytes(self, optimizer: Optimizer, weight: Tensor) -> int:
        """Return the size of the state that an optimiser from `build` will make for a weight."""
        if self.choice.is_default:
            return 2 * weight.nbytes
        state = (
            optimizer.new_state(weight, "meta")
            if isinstance(optimizer, ChunkedAdamW)
            else ImportedOptimizer(self.choice, self.config).state_of(weight)
        )
        if state is None:
            # It would not run on a meta tensor, so it is taken to be like AdamW.
            return 2 * weight.nbytes
        return sum(tensor.nbytes for tensor in tensors_in(state) if tensor.is_meta)
