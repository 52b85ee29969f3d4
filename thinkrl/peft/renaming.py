"""Moving an adapter between a model with a tower and its text class, which name layers apart."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from transformers import PreTrainedModel

from thinkrl.models.vision.tower import decoder_of

# Where transformers' classes keep the decoder and the head, now and before its release 4.52.
_DECODERS = ("model.", "model.language_model.", "model.text_model.", "language_model.model.")
_HEADS = ("lm_head.", "language_model.lm_head.")


def follow_renaming(config: Any, names: Sequence[str], model: PreTrainedModel) -> dict[str, str]:
    """Point an adapter's config at the layers of `model` that it was trained on.

    The model may be loaded as another class than the one that was trained. `config` is changed in
    place, and the result gives the model's own prefix for each of the tensors' `names` that moves.
    """
    prefixes = {} if config.is_prompt_learning else _moved_prefixes(names, model)
    if not prefixes:
        return {}
    modules = [name for name, _ in model.named_modules()]
    weights = [name for name, _ in model.named_parameters()]
    trained_as = {
        name: old + name.removeprefix(new) if name != new[:-1] else old[:-1]
        for name in (*modules, *weights)
        for old, new in prefixes.items()
        if f"{name}.".startswith(new)
    }
    _retarget(config, trained_as, modules, names)
    for key in ("modules_to_save", "target_parameters", "feedforward_modules"):
        if entries := getattr(config, key, None):
            setattr(config, key, _moved_entries(entries, trained_as, [*modules, *weights]))
    for key in ("rank_pattern", "alpha_pattern", "trainable_token_indices"):
        if isinstance(patterns := getattr(config, key, None), dict):
            setattr(config, key, _moved_patterns(patterns, trained_as, prefixes))
    return prefixes


def _moved_prefixes(names: Sequence[str], model: PreTrainedModel) -> dict[str, str]:
    paths = {module: f"{name}." for name, module in model.named_modules()}
    decoder, moved = decoder_of(model), {}
    if paths.get(decoder) in _DECODERS:
        children = [name for name, _ in decoder.named_children()]
        for old in _DECODERS:
            starts = tuple(f"{old}{child}." for child in children)
            if any(name.startswith(starts) for name in names):
                moved[old] = paths[decoder]
    if (head := paths.get(model.get_output_embeddings())) in _HEADS:
        moved |= {old: head for old in _HEADS if any(name.startswith(old) for name in names)}
    return {old: new for old, new in moved.items() if old != new}


def _retarget(
    config: Any, trained_as: Mapping[str, str], modules: Iterable[str], names: Sequence[str]
) -> None:
    """List the targets in full: a pattern may miss them now, or match the tower's layers too."""
    from peft.tuners.tuners_utils import check_target_module_exists

    def is_target(module: str) -> bool:
        if module not in trained_as and not any(name.startswith(f"{module}.") for name in names):
            return False
        return bool(check_target_module_exists(config, trained_as.get(module, module)))

    if getattr(config, "target_modules", None):
        config.target_modules = set(filter(is_target, modules))
        for key in ("exclude_modules", "layers_to_transform", "layers_pattern"):
            if hasattr(config, key):
                setattr(config, key, None)


def _moved_entries(
    entries: str | Iterable[str], trained_as: Mapping[str, str], names: Sequence[str]
) -> list[str]:
    """To peft, one string is a pattern for whole names, and a list holds their endings."""
    if isinstance(entries, str):
        return [own for own, old in trained_as.items() if re.fullmatch(entries, old)]
    moved = []
    for entry in entries:
        found = [own for own, old in trained_as.items() if f".{old}".endswith(f".{entry}")]
        matched = {name for name in names if f".{name}".endswith(f".{entry}")}
        moved += found if found and matched != set(found) else [entry]
    return moved


def _moved_patterns(
    patterns: Mapping[str, Any], trained_as: Mapping[str, str], prefixes: Mapping[str, str]
) -> dict[str, Any]:
    moved: dict[str, Any] = {}
    for pattern, value in patterns.items():
        ending = re.compile(rf"(.*\.)?({pattern})")
        found = [own for own, old in trained_as.items() if ending.fullmatch(old)]
        if not found:
            # AdaLoRA's keys name tensors of the adapter, which the model does not have yet.
            old = next((prefix for prefix in prefixes if pattern.startswith(prefix)), "")
            found = [prefixes.get(old, "") + pattern.removeprefix(old)]
        moved |= {name: value for name in found if name not in moved}
    return moved
