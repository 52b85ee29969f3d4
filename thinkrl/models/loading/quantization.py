"""Checkpoints that are published with quantised weights."""

from transformers import PreTrainedConfig, PreTrainedModel

BITSANDBYTES = "bitsandbytes"
# transformers can dequantise these as it reads them. Their own kernels have no backward pass.
DEQUANTIZED_AT_LOAD = ("mxfp4", "fp8")


def quantization_method(architecture: PreTrainedConfig) -> str | None:
    """Return how a checkpoint's weights are quantised, or None if they are not."""
    settings = _settings(architecture)
    if not settings:
        return None
    is_bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")
    return BITSANDBYTES if is_bitsandbytes else str(settings.get("quant_method"))


def quantized_bits(architecture: PreTrainedConfig) -> int | None:
    """Return the bits of a checkpoint's quantised weights, 4 unless it says; None without any."""
    if not (settings := _settings(architecture)):
        return None
    has_eight = settings.get("load_in_8bit") or settings.get("quant_method") == "fp8"
    bits = settings.get("bits")
    return bits if isinstance(bits, int) else 8 if has_eight else 4


def ask_to_dequantize(architecture: PreTrainedConfig) -> None:
    """Change a config so that `from_pretrained` gives plain weights, if its method allows that."""
    if quantization_method(architecture) in DEQUANTIZED_AT_LOAD:
        settings = {**_settings(architecture), "dequantize": True}
        # transformers clears only the outer config afterwards, and would save the inner one.
        vars(architecture.get_text_config()).pop("quantization_config", None)
        architecture.quantization_config = settings


def dequantized(model: PreTrainedModel) -> PreTrainedModel:
    """Give plain weights to a model that bitsandbytes has quantised. Any other is left as it is."""
    if getattr(model, "quantization_method", None) == BITSANDBYTES:
        model.dequantize().requires_grad_()
    return model


def _settings(architecture: PreTrainedConfig) -> dict[str, object]:
    configs = (architecture, architecture.get_text_config())
    return next(filter(None, (getattr(c, "quantization_config", None) for c in configs)), {})
