"""The base of our own architectures: a checkpoint must hold exactly the model's tensors."""

from typing import Any

from transformers import PreTrainedModel

from thinkrl.utils.errors import InputError


class StrictModel(PreTrainedModel):  # type: ignore[misc]
    """A model that refuses a checkpoint where transformers would only warn."""

    @classmethod
    def from_pretrained(cls, *args: Any, output_loading_info: bool = False, **options: Any) -> Any:
        """Load a checkpoint. A trunk or a classifier may start from a language model's.

        Raises:
            InputError: A tensor is missing or unexpected.
        """
        model, report = super().from_pretrained(*args, output_loading_info=True, **options)
        heads = set() if model.can_generate() else {"lm_head.weight", "score.weight"}
        for kind in ("missing", "unexpected"):
            if names := set(report[f"{kind}_keys"]) - heads:
                raise InputError(
                    f"the tensor {min(names)} is {kind} ({len(names)} in all). "
                    "Check that config.json belongs to these weights."
                )
        return (model, report) if output_loading_info else model
