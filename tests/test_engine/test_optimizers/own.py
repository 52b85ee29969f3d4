"""An optimiser of a user's, with every kind of state that published ones keep."""

import torch

SETTINGS = {
    "8bit": {"name": "adamw_8bit"},
    "stochastic": {"weights": "bfloat16"},
    "8bit_stochastic": {"name": "adamw_8bit", "weights": "bfloat16"},
    "8bit_compensated": {"name": "adamw_8bit", "weights": "bfloat16", "rounding": "compensated"},
    "muon": {"name": "muon", "momentum": 0.9},
    "muon_stochastic": {"name": "muon", "weights": "bfloat16"},
    "adafactor": {"name": "torch.optim:Adafactor"},
    "own": {"name": f"{__name__}:Averaging", "window": 2},
}


class Averaging(torch.optim.Optimizer):
    def __init__(self, weights, lr, window=3):
        super().__init__(weights, {"lr": lr, "window": window, "count": 0})

    @torch.no_grad()
    def step(self):
        shared = torch.ones(3)
        for group in self.param_groups:
            group["count"] += 1
            for weight in (w for w in group["params"] if w.grad is not None):
                state = self.state[weight]
                recent = [*state.get("recent", []), weight.grad.clone()][-group["window"] :]
                state.update(recent=recent, shared=shared, unused=None)
                weight.sub_(sum(recent), alpha=group["lr"] / group["count"])
