"""Models that give a number for each token: critics and reward models."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from thinkrl.data.batch import Batch
from thinkrl.models.attention.packing import PrefixTree
from thinkrl.models.loading.model_classes import classifier_class
from thinkrl.models.policies.base import Quantity
from thinkrl.models.policies.transformer import (
    TransformerPolicy,
    apply_scalar_head,
    before_trained_tokens,
)
from thinkrl.models.vision.tower import decoder_of, freeze_tower, has_tower
from thinkrl.utils.errors import InputError


class ScalarPolicy(TransformerPolicy):
    """A decoder for sequence classification with one label, read at every token.

    It gives `values`, from the state before each token, and `rewards`, from the state after it.
    What it saves loads with `AutoModelForSequenceClassification`, for the architectures that this
    knows. The arguments are those of `TransformerPolicy`.
    """

    head_kind = "scalar"

    def __init__(self, model: PreTrainedModel, **options: Any) -> None:
        if not is_scalar_decoder(model):
            raise InputError(
                f"{type(model).__name__} is not a decoder with one score. Load it with "
                "AutoModelForSequenceClassification and num_labels=1."
            )
        freeze_tower(model)
        super().__init__(model, **options)

    @classmethod
    def from_trunk_of(cls, policy: TransformerPolicy) -> "ScalarPolicy":
        """Copy a policy's trunk without any tower, under a new head that gives 0."""
        source = policy.transformer
        is_nested = has_tower(source.config) or source.base_model is source
        trunk = decoder_of(source) if is_nested else source.base_model
        config = copy.deepcopy(trunk.config if is_nested else source.config)
        config.num_labels = 1
        try:
            with torch.device("meta"):
                model = classifier_class(config).from_config(config, dtype=source.dtype)
            nn.init.zeros_(model.score.to_empty(device=policy.device).weight)
        except (ValueError, AttributeError) as error:
            raise InputError(
                f"transformers has no sequence classifier for {config.model_type} to use as a "
                "critic. Set algorithm.share_trunk=true."
            ) from error
        # The weights are copied as they are, which may be as one rank's shards.
        # As parameters, those that several layers share stay one.
        weights = copy.deepcopy(trunk.state_dict(keep_vars=True))
        model.base_model.load_state_dict(weights, assign=True)
        for name, buffer in trunk.named_buffers(remove_duplicate=False):
            owner, _, key = name.rpartition(".")
            setattr(model.base_model.get_submodule(owner), key, buffer.clone())
        return cls.like(policy, model)

    @classmethod
    def like(cls, policy: TransformerPolicy, model: PreTrainedModel) -> "ScalarPolicy":
        """Wrap `model` with the device and the settings of `policy`.

        :meta private:
        """
        return cls(
            model.to(policy.device),
            fast_path=policy.fast_path,
            compute_dtype=policy.compute_dtype,
            activation_checkpointing=policy.activation_checkpointing,
            compile=policy.compiles,
        )

    def _score_packed(
        self, batch: Batch, tree: PrefixTree, hidden: Tensor, want: Sequence[Quantity]
    ) -> dict[Quantity, Tensor]:
        return _read(apply_scalar_head(self.transformer.score, hidden)[tree.nodes], batch)

    def _score_plain(self, batch: Batch, want: Sequence[Quantity]) -> dict[Quantity, Tensor]:
        hidden = self._plain_outputs(batch["input_ids"], batch["attention_mask"])
        scalars = apply_scalar_head(self.transformer.score, hidden.flatten(0, 1))
        # Under a device map, the head may be on another GPU than the batch.
        return _read(scalars.view(hidden.shape[:2]).to(self.device), batch)


def _read(scalars: Tensor, batch: Batch) -> dict[Quantity, Tensor]:
    return {"values": before_trained_tokens(scalars, batch), "rewards": scalars[batch["loss_mask"]]}


def is_scalar_decoder(model: PreTrainedModel) -> bool:
    """Whether the model has the one-label `score` head that transformers gives its decoders."""
    return isinstance(getattr(model, "score", None), nn.Module) and model.config.num_labels == 1


def final_rewards(rewards: Tensor, loss_mask: Tensor) -> Tensor:
    """Return `[B]`: each row's entry of `rewards` `[B, T]` at its last trained token."""
    return rewards.gather(1, loss_mask.cumsum(1).argmax(1, keepdim=True))[:, 0]


class ValueHead(nn.Linear):
    """A critic that is one linear layer on the policy's own trunk. It starts at 0.

    Args:
        hidden_size: The width of the trunk's states.
    """

    FILE_NAME = "value_head.safetensors"

    def __init__(self, hidden_size: int) -> None:
        super().__init__(hidden_size, 1, dtype=torch.float32)
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)

    def save_pretrained(self, folder: str | Path) -> None:
        """Write the head into `folder`."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        save_file(self.state_dict(), Path(folder, self.FILE_NAME))

    @classmethod
    def from_pretrained(cls, folder: str | Path) -> "ValueHead":
        """Read what `save_pretrained` wrote."""
        state = load_file(Path(folder, cls.FILE_NAME))
        head = cls(state["weight"].shape[1])
        head.load_state_dict(state)
        return head
