"""Replacing the objects in a config. One that has none is passed on before torch is imported."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from thinkrl.config.run_layout import CONFIG, INPUTS
from thinkrl.config.runs import stored_config
from thinkrl.config.train import TrainConfig
from thinkrl.training.inputs.folder import InputFolder
from thinkrl.utils.errors import InputError
from thinkrl.utils.imports import PYTHON_PREFIX

_MODELS = ("model", "teacher", "reference")


def loaded_model(values: Mapping[str, Any], key: str = "model") -> Any:
    """Return the model that a section holds as an object, or None."""
    section = values.get(key)
    model = section.get("name") if isinstance(section, Mapping) else section
    return model if hasattr(model, "state_dict") else None


def output_dir_of(values: Mapping[str, Any]) -> Path:
    """Return the run folder of a config that has not been validated."""
    train = values.get("train")
    named = (
        train.get("output_dir")
        if isinstance(train, Mapping)
        else getattr(train, "output_dir", None)
    )
    return Path(
        named if isinstance(named, str | PathLike) else TrainConfig().output_dir
    ).expanduser()


@contextmanager
def stored_in_run(
    values: dict[str, Any], *, resume: bool = False, keep: bool = False
) -> Iterator[dict[str, Any]]:
    """Yield a config whose objects lie in its run folder. They stay if the run has recorded them.

    Args:
        values: The config.
        resume: A loaded model may have been trained since, so the run's own record stands for it.
        keep: Leave them there in any case.
    """
    run = output_dir_of(values)
    folder, earlier = InputFolder(run / INPUTS), stored_config(run) if resume else {}
    try:
        with ExitStack() as cleanup:
            yield _without_objects(values, folder, cleanup, earlier)
            if keep:
                cleanup.pop_all()
    finally:
        recorded = ""
        with suppress(OSError):
            recorded = (run / CONFIG).read_text(encoding="utf-8", errors="replace")
        if not keep:
            folder.remove_unless_in(recorded)


@contextmanager
def stored_beside(values: dict[str, Any], out: str | Path | None) -> Iterator[dict[str, Any]]:
    """Yield a config whose objects are stored for the block.

    They lie beside any output, so that an interrupted call finds the same names when it resumes.
    """
    with ExitStack() as cleanup:
        target = Path(out or Path(cleanup.enter_context(TemporaryDirectory()), "out")).expanduser()
        folder = InputFolder(target.absolute().parent / f".{target.name}.{INPUTS}")
        cleanup.callback(folder.remove_unless_in, "")
        yield _without_objects(values, folder, cleanup, {})


def _without_objects(
    values: dict[str, Any], folder: InputFolder, cleanup: ExitStack, earlier: Mapping[str, Any]
) -> dict[str, Any]:
    values = dict(values)
    if hasattr(values.get("peft"), "peft_type"):
        from thinkrl.peft.from_peft import section_of

        values["peft"] = section_of(values["peft"])
    for key in _MODELS:
        section, model = values.get(key), loaded_model(values, key)
        section = dict(section) if isinstance(section, Mapping) else {"name": section}
        if model is None and not hasattr(section.get("tokenizer"), "save_pretrained"):
            continue
        from thinkrl.training.inputs import models

        if model is not None:
            cleanup.enter_context(models.off_the_device(model))
            if models.is_quantized_on_load(model) and not getattr(model, "peft_config", None):
                values["peft"] = _as_qlora(values.get("peft") if key == "model" else None, key)
        if model is not None and earlier.get(key):
            own = {name: earlier[key].get(name) for name in ("name", "revision", "tokenizer")}
            values[key] = section | own
        else:
            values[key] = models.stored_model(section, key, folder)
    if isinstance(data := values.get("data"), Mapping):
        values["data"] = _with_stored_rows(dict(data), folder, cleanup)
    return values


def _as_qlora(peft: Any, key: str) -> dict[str, Any]:
    if not isinstance(peft, Mapping) or peft.get("method", "lora") not in ("lora", "qlora"):
        raise InputError(
            f"{key} is in 4 bits, which ThinkRL uses only under a LoRA. Pass its name."
        )
    return {**peft, "method": "qlora"}


def _with_stored_rows(
    data: dict[str, Any], folder: InputFolder, cleanup: ExitStack
) -> dict[str, Any]:
    for role in ("train", "eval"):
        given = data.get(role)
        is_named = isinstance(given, dict) and isinstance(given.get("path"), str | PathLike)
        if not (is_named or isinstance(given, str | PathLike | None)):
            from thinkrl.training.inputs.rows import stored_sources

            data[role] = stored_sources(given, f"data.{role}", folder, cleanup)
    sources = train if isinstance(train := data.get("train"), list) else [train]
    if any(isinstance(s, dict) and str(s.get("path")).startswith(PYTHON_PREFIX) for s in sources):
        data["streaming"] = True
    return data
