"""Reading one of peft's own config objects as a `peft` section."""

from dataclasses import fields
from typing import Any

from thinkrl.peft.config import PEFT_DEFAULT
from thinkrl.utils.errors import InputError
from thinkrl.utils.logging import logger

_METHODS = {
    "LORA": "lora",
    "ADALORA": "adalora",
    "IA3": "ia3",
    "PREFIX_TUNING": "prefix_tuning",
    "P_TUNING": "p_tuning",
}
_OWN_NAMES = {
    **{n: n for n in ("r", "target_modules", "modules_to_save", "use_rslora")},
    **{n: n for n in ("feedforward_modules", "num_virtual_tokens")},
    "lora_alpha": "alpha",
    "target_r": "r",
    "init_r": "initial_r",
    "orth_reg_weight": "orthogonality_coef",
}
# The run decides these.
_PASSED_OVER = {
    *("task_type", "peft_type", "peft_version", "auto_mapping", "base_model_name_or_path"),
    *("revision", "inference_mode", "runtime_config", "lora_dropout", "use_dora", "total_step"),
}


def method_of(peft_type: Any) -> str | None:
    """Return `peft.method` for one of peft's kinds of adapter, if ThinkRL trains it."""
    return _METHODS.get(str(getattr(peft_type, "value", peft_type)))


def section_of(config: Any) -> dict[str, Any]:
    """Return the section that makes the same adapter. Where the defaults differ, peft's hold."""
    if isinstance(config, type):
        raise InputError(f"peft is a class. Pass one of its objects: {config.__name__}(...).")
    if (method := method_of(config.peft_type)) is None:
        raise InputError(f"peft: {type(config).__name__} is not supported. Use a LoraConfig.")
    if getattr(config, "lora_dropout", 0):
        logger.warning("lora_dropout has no effect, as ThinkRL always trains without dropout.")
    section: dict[str, Any] = {"method": "dora" if getattr(config, "use_dora", False) else method}
    options = {}
    for field in fields(config):
        value = getattr(config, field.name)
        value = sorted(value) if isinstance(value, set) else value
        default = field.default_factory() if callable(field.default_factory) else field.default
        if field.name in _PASSED_OVER or (field.name, method) == ("r", "adalora"):
            continue
        if field.name in _OWN_NAMES:
            section |= {_OWN_NAMES[field.name]: value} if value else {}
        elif value != default:
            options[field.name] = value
    if method in ("lora", "adalora"):
        section.setdefault("target_modules", PEFT_DEFAULT)
    return section | ({"options": options} if options else {})
