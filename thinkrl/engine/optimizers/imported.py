"""An optimiser that is named by its import path: its arguments, and a rehearsal of it."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from thinkrl.engine.config import OptimizerChoice, OptimizerConfig
from thinkrl.engine.optimizers.adamw import Group
from thinkrl.utils.errors import InputError, describe_exception
from thinkrl.utils.imports import construct, import_object

_ARGUMENTS = {"weight_decay": "weight_decay", "adam_betas": "betas", "adam_eps": "eps"}


class ImportedOptimizer:
    """A subclass of `torch.optim.Optimizer`, with the arguments that a config gives it.

    Raises:
        InputError: It is no such class, or `config` has a key that it would ignore.
    """

    def __init__(self, choice: OptimizerChoice, config: OptimizerConfig) -> None:
        self._name = choice.import_path
        found = import_object(choice.name) if isinstance(choice.name, str) else choice.name
        if not (inspect.isclass(found) and issubclass(found, Optimizer)):
            raise InputError(f"optimizer: {self._name} is no subclass of torch.optim.Optimizer.")
        self._class = found
        self._options = {"lr": config.learning_rate, **choice.options}
        self._options |= self._hyperparameters(config, choice.options)

    def build(self, groups: Sequence[Group]) -> Optimizer:
        """Return the optimiser of these weights."""
        return build_optimizer(self._class, groups, self._options, self._name)

    def rehearse(self, device: torch.device) -> None:
        """Build it for a small matrix, and on a CPU update that: its kernels may need the GPU."""
        rehearse(self._class, self._options, self._name, takes_step=device.type == "cpu")

    def state_of(self, weight: Tensor) -> dict[str, Any] | None:
        """Return the state that it would make for a weight as meta tensors, or None if unknown."""
        stand_in = torch.empty_like(weight, device="meta").requires_grad_()
        stand_in.grad = torch.empty_like(stand_in)
        states: Mapping[Tensor, Any] = {}
        with suppress(Exception):
            optimizer = self.build([{"params": [stand_in]}])
            states = optimizer.state
            optimizer.step()
            return dict(states[stand_in])
        # A step that reads a value fails on a meta tensor, but has mostly made its state by then.
        return states.get(stand_in) or None

    def _hyperparameters(self, config: OptimizerConfig, own: Mapping[str, Any]) -> dict[str, Any]:
        parameters = inspect.signature(self._class).parameters
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        passed = {}
        for key, argument in _ARGUMENTS.items():
            value = getattr(config, key)
            is_set = value != type(config).model_fields[key].default
            if argument in own:
                if is_set:
                    raise InputError(f"Set algorithm.{key} or optimizer.{argument}, but not both.")
            elif argument in parameters or (takes_any and is_set):
                # AdamW's defaults must not replace another optimiser's, but no decay means none.
                if key == "weight_decay" or value != OptimizerConfig.model_fields[key].default:
                    passed[argument] = value
            elif is_set:
                raise InputError(
                    f"algorithm.{key} has no effect: {self._name} takes no '{argument}'. Remove it."
                )
        return passed


def build_optimizer(
    kind: type[Optimizer], groups: Sequence[Group], options: Mapping[str, Any], name: str
) -> Optimizer:
    """Build a class from the options in a config, or raise an `InputError` that names the fault."""
    first = next(iter(inspect.signature(kind).parameters))
    if first in options:
        raise InputError(f"optimizer.{first}: {name} gets the trained weights there. Remove it.")
    try:
        optimizer: Optimizer = construct(partial(kind, groups), options)
    except InputError as error:
        raise InputError(f"optimizer: {name}, given {', '.join(options)}: {error}") from error
    return optimizer


def rehearse(
    kind: type[Optimizer], options: Mapping[str, Any], name: str, *, takes_step: bool = True
) -> None:
    """Raise an `InputError` if the optimiser cannot be built for a small matrix, or update it."""
    weight = torch.ones(8, 8, device="cpu", requires_grad=True)
    weight.grad = torch.ones_like(weight)
    optimizer = build_optimizer(kind, [{"params": [weight]}], options, name)
    if not takes_step:
        return
    try:
        optimizer.step()
    except Exception as error:
        raise InputError(
            f"optimizer: {name} cannot update a matrix from its gradient "
            f"({describe_exception(error)}). Change its options, or choose another."
        ) from error
