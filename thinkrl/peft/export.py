"""Turning a run's model into a folder that plain transformers loads."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel

from thinkrl.data.processor import Processor, blank_image
from thinkrl.models.config import ModelConfig
from thinkrl.models.loading.pretrained_config import read_adapter_config
from thinkrl.models.loading.quiet import without_bars
from thinkrl.models.loading.source import ModelSource
from thinkrl.models.vision.tower import tower_modules
from thinkrl.peft.adapters import adapter_method, load_base, load_for_inference
from thinkrl.peft.merging import check_layers_merge, merge_adapter
from thinkrl.peft.saved_adapter import adapter_tensor_names, attach_saved_adapter
from thinkrl.utils.errors import InputError, ThinkRLError
from thinkrl.utils.files import atomic_folder, explaining_writes

# Merging reorders float32 sums. The limit is relative to the largest output.
_TOLERANCE = 1e-3


@dataclass(frozen=True)
class ExportCheck:
    """The largest differences in the outputs on a probe.

    Attributes:
        from_trained: Between the export and the trained model.
        from_base: Between the export and the model without its adapter, if there was one.
    """

    from_trained: float
    from_base: float | None


def export(run: Path, out: Path, *, trust_remote_code: bool = False) -> ExportCheck:
    """Write a run's model in float32 with any adapter merged, load it again, and compare.

    Args:
        run: A run folder, or the folder of a model or an adapter.
        out: A new or empty folder. Nothing appears there unless the check passes.
        trust_remote_code: Run Python code that comes with the model.
    """
    check_destination(out)

    def open_folder(folder: Path) -> ModelSource:
        settings = ModelConfig(
            name=str(folder.absolute()),
            device="cpu",
            dtype="float32",
            trust_remote_code=trust_remote_code,
        )
        return ModelSource.open(settings, key="RUN")

    source = open_folder(run / "model" if (run / "model").is_dir() else run)
    head, method = source.head_kind, adapter_method(source)
    if source.adapter_dir and read_adapter_config(source.adapter_dir).get("num_virtual_tokens"):
        raise InputError(
            f"A {method} adapter cannot be merged: it adds virtual tokens, and changes no weights. "
            f"Use {source.adapter_dir} as it is, with thinkrl generate or peft.PeftModel."
        )
    model = load_for_inference(source, head)
    check_layers_merge(model)
    probe = partial(_probe, processor=source.processor if _adapts_tower(source, model) else None)
    trained = probe(model)
    del model
    model, base = load_base(source, head, method, trainable=True), None
    if source.adapter_dir is not None:
        # QLoRA's adapter was trained on the rounded weights, so those are what it is merged into.
        model = model.dequantize() if method == "qlora" else model
        base = probe(model)
        model = merge_adapter(attach_saved_adapter(model, source.adapter_dir, trainable=False))
    with explaining_writes(out), atomic_folder(out.resolve()) as folder, without_bars():
        model.save_pretrained(folder)
        source.save_preprocessors(folder)
        del model
        exported = probe(open_folder(folder).load(head, trainable=False))
        gap = float((exported - trained).abs().max())
        if not gap <= _TOLERANCE * float(trained.abs().max()):
            raise ThinkRLError(
                f"The export's outputs differ from the trained model's by {gap:.3g}, "
                "so nothing was written."
            )
    return ExportCheck(gap, None if base is None else float((exported - base).abs().max()))


def check_destination(out: Path) -> None:
    """Refuse a folder whose content an export would replace."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"--out: {out} exists and is not an empty folder. Name a new one.")


def _adapts_tower(source: ModelSource, model: PreTrainedModel) -> bool:
    """Text alone would not show whether such an adapter was merged."""
    if source.processor is None or source.adapter_dir is None:
        return False
    tower = tuple(f"{name}." for name in tower_modules(model.get_base_model()))
    return any(name.startswith(tower) for name in adapter_tensor_names(source.adapter_dir))


@torch.no_grad()
def _probe(model: PreTrainedModel, processor: Processor | None) -> Tensor:
    vocab_size = model.config.get_text_config().vocab_size
    rows = torch.randint(vocab_size // 2, (3, 1, 16), generator=torch.Generator().manual_seed(0))
    inputs = [{"input_ids": row} for row in rows]
    if processor is not None:
        inputs.append(processor.inputs([[blank_image()]]))
    return torch.cat([model(**row, use_cache=False).logits[0, -16:] for row in inputs])
