"""Changing the settings of a loaded model under which a library's own code would fail."""

from transformers import PreTrainedModel

from thinkrl.models.experts.weights import loop_over_odd_experts
from thinkrl.models.loading.outputs import drop_unusable_outputs


def make_runnable(model: PreTrainedModel) -> None:
    """Let any valid checkpoint run and train. What the model computes stays the same."""
    drop_unusable_outputs(model)
    loop_over_odd_experts(model)
    for module in model.modules():
        # On such CPUs, bitsandbytes would repack a layer into a form that has no backward pass.
        if getattr(module, "support_avx512bf16_for_cpu", False):
            module.support_avx512bf16_for_cpu = False
