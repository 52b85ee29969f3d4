"""Reading a checkpoint that was written while the model was loaded as another class.

Earlier releases loaded some models with a tower as their text class, and trained the tower of the
others along, although text gives it no gradient. The weights are the same under other names.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

from torch import nn

from thinkrl.models.vision.policy import VisionPolicy

_NESTING = re.compile(r"(?<![^.])(language|text)_model\.")


def migrate_state(state: Mapping[str, Any], modules: Mapping[str, nn.Module]) -> dict[str, Any]:
    """Return an engine's state under today's names. What does not fit is left for the caller.

    Args:
        state: What `Engine.state_dict` returned.
        modules: The trainables, by name.
    """
    names: dict[str, str | None] = {}
    for owner, module in modules.items():
        saved = [name for name in state["weights"] if name.startswith(f"{owner}.")]
        own = [name for name, w in module.named_parameters(prefix=owner) if w.requires_grad]
        # With images, a tower that is missing from one side has really been trained on the other.
        if not isinstance(module, VisionPolicy) and not set(saved) <= set(own):
            names |= _new_names(saved, own)
    if not names:
        return dict(state)
    # AdaLoRA knows the policy's weights by their names inside peft's wrapper.
    inner = {_in_adapter(old): new and _in_adapter(new) for old, new in names.items()}
    hooks = {
        index: {key: _renamed(value, inner) for key, value in hook.items()}
        for index, hook in state.get("hooks", {}).items()
    }
    tensors = {key: _renamed(state.get(key, {}), names) for key in ("weights", "optimizer")}
    return {**state, **tensors, "hooks": hooks}


def _new_names(saved: Collection[str], own: Collection[str]) -> dict[str, str | None]:
    """Map each saved name to the model's own, and those of a tower to None."""
    by_text_name = {_NESTING.sub("", name, count=1): name for name in own}
    names: dict[str, str | None] = {}
    for name in saved:
        names[name] = by_text_name.get(_NESTING.sub("", name, count=1))
    # The tower lies beside the language model, whose own weights must all have been found.
    nested = (_NESTING.search(name) for name in saved)
    if (match := next(filter(None, nested), None)) is None:
        return {old: new for old, new in names.items() if new}
    wrapper, language = match.string[: match.start()], match.string[: match.end()]
    return {
        old: new
        for old, new in names.items()
        if new or (old.startswith(wrapper) and not old.startswith(language))
    }


def _in_adapter(name: str) -> str:
    return name.partition(".base_model.model.")[2]


def _renamed(values: Any, names: Mapping[str, str | None]) -> Any:
    if not isinstance(values, Mapping):
        return values
    return {new: value for old, value in values.items() if (new := names.get(old, old))}
