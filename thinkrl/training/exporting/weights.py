"""An export's weights: out of a checkpoint, with an adapter merged, and rounded.

Each stage reads files that are mapped into memory, and writes a shard at a time.
"""

import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.dynamic_module_utils import get_relative_import_files
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME

from thinkrl.config.files import read_config
from thinkrl.config.run_layout import CONFIG, TEMPLATE
from thinkrl.data.chat.supplied import note_supplied
from thinkrl.engine.migration import migrate_state
from thinkrl.models.compatibility import open_paired
from thinkrl.models.loading.pretrained_config import read_adapter_config, stand_in_weights
from thinkrl.models.loading.source import ModelSource
from thinkrl.models.loading.weight_files import (
    edit_config,
    mapped_tensors,
    round_without_bias,
    save_streamed,
    write_weights,
)
from thinkrl.models.patching import overridden
from thinkrl.models.policies.transformer import TransformerPolicy
from thinkrl.peft.adapters import adapter_method, load_base, load_for_inference
from thinkrl.peft.merging import check_layers_merge, exported_tensors
from thinkrl.training.building import load_policy
from thinkrl.training.compatibility import asked_by_run
from thinkrl.training.exporting.probe import Probe, load_plain, open_saved, precision_of
from thinkrl.training.fingerprints.inputs import check_model
from thinkrl.training.saving.checkpoint_files import DAMAGE, load_checkpoint
from thinkrl.training.saving.resuming import with_saved_adapter
from thinkrl.training.saving.shutdown import save_output
from thinkrl.training.schema import Config
from thinkrl.utils.errors import InputError, ThinkRLError, first_line

# Merging reorders float32 sums. The limit is relative to the largest output.
_TOLERANCE = 1e-3


class _PartialCheckpointError(Exception):
    """A checkpoint lacks weights that were not trained."""


def save_policy_of(checkpoint: Path, folder: Path, trust_remote_code: bool) -> None:
    """Write the policy in a checkpoint as a run's `model/` would have it."""
    stored = checkpoint.resolve().parents[1] / CONFIG
    if not stored.is_file():
        raise InputError(f"A checkpoint needs its run's config, but there is no {stored}.")
    plain = {"device": "cpu", "dtype": "float32", "compile": False, "fast_path": False}
    values: dict[str, Any] = read_config(stored) | {"callbacks": None}
    values["model"] |= {**plain, "trust_remote_code": trust_remote_code}
    config = with_saved_adapter(Config.from_mapping(values), stored.parent)
    try:
        state = load_checkpoint(checkpoint)["algorithm"]["engine"]
    except DAMAGE as error:
        raise InputError(f"{checkpoint} is damaged ({first_line(error)}). Name another.") from error
    model = open_paired(config.model, asked_by_run(config, "single"))
    if adapter_method(model, config.peft) not in (None, "qlora"):
        # Only the adapter is written, so its base may stay as its files have it.
        as_stored = config.model.model_copy(update={"dtype": precision_of(model)})
        model = open_paired(as_stored, asked_by_run(config, "single"))
    if (template := stored.with_name(TEMPLATE)).is_file():
        note_supplied(model.tokenizer, template.read_text(encoding="utf-8"))
    policy = _load_policy(config, model, state["weights"])
    check_model(stored.parent, model)
    config.algorithm.extend_policy(policy)
    saved = migrate_state(state, {"policy": policy})["weights"]
    weights = {name: w for name, w in policy.named_parameters(prefix="policy") if w.requires_grad}
    # Weights that an algorithm has added to its policy must not be left out unnoticed.
    for name in sorted({*weights, *(name for name in saved if name.startswith("policy."))}):
        if name not in saved or name not in weights or saved[name].shape != weights[name].shape:
            raise InputError(f"{checkpoint} does not fit {config.model.name}: {name} differs.")
        weights[name].data = saved[name].to(weights[name].dtype)
    own = policy.model

    def save(path: str, **_: object) -> None:
        with overridden([(own, "save_pretrained", whole_save)]):
            save_streamed(own, exported_tensors(own)[0], Path(path))

    whole_save = own.save_pretrained
    with overridden([] if policy.is_adapted else [(own, "save_pretrained", save)]):
        save_output(policy, folder, config, model)


def _load_policy(
    config: Config, model: ModelSource, saved: Mapping[str, Tensor]
) -> TransformerPolicy:
    """If the checkpoint has every weight, the base is not read, let alone widened to float32."""

    def from_checkpoint(skeleton: nn.Module) -> dict[str, Tensor]:
        first = {weight: name for name, weight in skeleton.named_parameters()}
        own = skeleton.state_dict(keep_vars=True)
        found = {name: saved.get(f"policy.model.{first.get(w)}") for name, w in own.items()}
        fitting = {n: t for n, t in found.items() if t is not None and t.shape == own[n].shape}
        if len(fitting) < len(own):
            raise _PartialCheckpointError
        return fitting

    token = stand_in_weights.set(from_checkpoint)
    try:
        return load_policy(config, model)
    except _PartialCheckpointError:
        stand_in_weights.set(None)
        return load_policy(config, model)
    finally:
        stand_in_weights.reset(token)


def merge(source: ModelSource, folder: Path, probe: Probe) -> tuple[Tensor, Tensor | None]:
    """Write a model in float32, with any adapter merged, and check it against the unmerged one.

    Returns:
        The probe's outputs for the trained model, and for its base if it has an adapter.
    """
    head, method, base = source.head_kind, adapter_method(source), None
    trusts = source.settings.trust_remote_code
    if source.adapter_dir is not None:
        saved = read_adapter_config(source.adapter_dir)
        if saved.get("num_virtual_tokens"):
            raise InputError(
                f"A {method} adapter cannot be merged: it adds virtual tokens, and changes no "
                f"weights. Use {source.adapter_dir} as it is, with thinkrl generate or "
                "peft.PeftModel."
            )
        if method == "qlora" or _writes_into_its_base(saved):
            source = open_saved(source.adapter_dir, trusts, dtype="float32")
        base = probe(load_base(source, head, method, trainable=False))
    model = load_for_inference(source, head)
    check_layers_merge(model)
    trained, (tensors, is_tied) = probe(model), exported_tensors(model)
    folder.mkdir()
    widened = ((name, t.float() if t.is_floating_point() else t) for name, t in tensors)
    plain = model.get_base_model() if source.adapter_dir else model
    untied = {"tie_word_embeddings": False} if is_tied is False else {}
    save_streamed(plain, widened, folder, dtype="float32", **untied)
    source.save_preprocessors(folder)
    del model, plain
    gap = float((probe(load_plain(open_saved(folder, trusts))) - trained).abs().max())
    if not gap <= _TOLERANCE * float(trained.abs().max()):
        raise ThinkRLError(
            f"The export's outputs differ from the trained model's by {gap:.3g}, "
            "so nothing was written."
        )
    return trained, base


def _writes_into_its_base(adapter: Mapping[str, object]) -> bool:
    """Such weights would be rounded to the base's precision as they load."""
    is_whole = adapter.get("modules_to_save") or adapter.get("trainable_token_indices")
    has_biases = adapter.get("bias") not in (None, "none")
    return bool(is_whole or has_biases or isinstance(adapter.get("init_lora_weights"), str))


def write_rounded(source: ModelSource, folder: Path, dtype: str) -> None:
    """Write a model that has no adapter in this precision, with its config and tokenizer."""
    origin = Path(source.location)
    for path in (origin / CONFIG_NAME, origin / GENERATION_CONFIG_NAME, *_own_code(source)):
        if path.is_file():
            shutil.copyfile(path, folder / path.name)
    edit_config(folder, dtype=dtype)
    source.save_preprocessors(folder)
    is_language = source.head_kind == "language"
    skeleton = source.skeleton(source.language_class, source.architecture) if is_language else None
    # transformers keeps these in float32 in any model, so rounding them would only lose.
    exact = set(getattr(skeleton, "_keep_in_fp32_modules_strict", None) or ())

    def rounded() -> Iterator[tuple[str, Tensor]]:
        for name, tensor in mapped_tensors(origin).items():
            is_kept = not tensor.is_floating_point() or not exact.isdisjoint(name.split("."))
            yield name, tensor if is_kept else round_without_bias(tensor, getattr(torch, dtype))

    write_weights(rounded(), folder)


def _own_code(source: ModelSource) -> set[Path]:
    """Return the modules that the model's config names, and their imports, but no other script."""
    named = (getattr(source.architecture, "auto_map", None) or {}).values()
    modules = (Path(source.location, f"{name.rpartition('.')[0]}.py") for name in map(str, named))
    found = [str(path) for path in modules if path.is_file() and path.stem.isidentifier()]
    return {Path(path) for own in found for path in (own, *get_relative_import_files(own))}
