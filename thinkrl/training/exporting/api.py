"""`thinkrl.export`: from a run, or one of its checkpoints, to a plain transformers model."""

import json
import shutil
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor

from thinkrl.config.run_layout import CHECKPOINTS, MODEL
from thinkrl.config.runs import is_run, model_folder
from thinkrl.models.loading.quantization import quantization_method
from thinkrl.models.loading.source import ModelSource
from thinkrl.models.vision.tower import tower_modules
from thinkrl.peft.saved_adapter import adapter_tensor_names
from thinkrl.training.exporting import hub, serving, weights
from thinkrl.training.exporting.card import model_card
from thinkrl.training.exporting.history import RunHistory
from thinkrl.training.exporting.probe import Probe, load_plain, open_saved, precision_of
from thinkrl.training.saving.checkpoint_files import STATE_FILE
from thinkrl.training.saving.checkpoints import BEST_FILE, Checkpoints
from thinkrl.utils.errors import InputError, suggest
from thinkrl.utils.files import atomic_folder, explaining_writes
from thinkrl.utils.logging import logger
from thinkrl.utils.output import claim_output

DTYPES = ("auto", "float32", "bfloat16", "float16")
_PROBE_SAMPLES, _PROBE_TOKENS = 16, 32


@dataclass(frozen=True)
class ExportCheck:
    """How an export compares with the trained model, on a probe, with both computing in float32.

    Attributes:
        from_trained: The largest difference between their outputs.
        from_base: The same between the export and the model without its adapter, if it had one.
        dtype: The precision of its weights.
        rounding_kl: For a language model, the mean KL from the trained model's next-token
            distribution to the export's. It is taken on the run's own completions, if it has any.
        same_top_token: The share of those tokens at which both find the same one likeliest.
        num_tokens: How many tokens those are.
        url: Where it was pushed to, if it was.
    """

    from_trained: float
    from_base: float | None
    dtype: str = "float32"
    rounding_kl: float | None = None
    same_top_token: float | None = None
    num_tokens: int = 0
    url: str | None = None

    def describe(self) -> str:
        """Say what rounding has cost.

        :meta private:
        """
        text = f"Its weights are in {self.dtype}"
        if self.rounding_kl is None or self.dtype == "float32":
            gap = f"{self.from_trained:.1e}"
            return f"{text}, and its outputs are within {gap} of the trained model's."
        return (
            f"{text}. Rounding has cost a KL of {self.rounding_kl:.1e} per token, and the "
            f"likeliest one is the same at {self.same_top_token:.1%} of {self.num_tokens:,} tokens."
        )


def export_run(
    run: Path, out: Path, *, dtype: str, push: str | None, public: bool, trust_remote_code: bool
) -> ExportCheck:
    """Do the work of `thinkrl.export`, by way of a scratch folder beside `out`."""
    if dtype not in DTYPES:
        raise InputError(f"--dtype: there is no '{dtype}'. {suggest(dtype, DTYPES)}")
    if public and push is None:
        raise InputError("--public has no effect without --push. Remove it.")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"--out: {out} exists and is not an empty folder. Name a new one.")
    saved, target = _weights_of(run), out.resolve()
    history = RunHistory.of(saved)
    if push is not None:
        hub.check_repository(push, public=public)
    # With a fixed name, the next call clears away what a killed one has left.
    scratch = target.with_name(f".{target.name}.checkpoint")
    with claim_output(target), explaining_writes(out):
        try:
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir()
            if (saved / STATE_FILE).is_file():
                weights.save_policy_of(saved, scratch / "policy", trust_remote_code)
                saved = scratch / "policy"
            source = open_saved(saved, trust_remote_code)
            with atomic_folder(target) as folder:
                check = _write(source, history, dtype, folder, scratch)
                _describe(source, history, check, folder, push or target.name)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
    return check if push is None else replace(check, url=hub.push(out, push, public=public))


def _weights_of(given: Path) -> Path:
    """Return the model, adapter or checkpoint that a path stands for."""
    if given.parent.name == CHECKPOINTS and given.is_dir() and not (given / STATE_FILE).is_file():
        raise InputError(f"{given} lacks its {STATE_FILE}. Name another checkpoint.")
    if not (given.is_dir() and is_run(given)):
        return given / MODEL if (given / MODEL).is_dir() else given
    if (given / MODEL).is_dir():
        _name_better_checkpoint(given)
        return model_folder(given)
    latest = Checkpoints(given / CHECKPOINTS, keep=1).find_latest()
    if latest is None:
        raise InputError(
            f"{given} has no model yet. Finish it with: thinkrl train --resume {given}"
        )
    logger.info(f"{given} has not finished, so {latest.name} is exported.")
    return latest


def _name_better_checkpoint(run: Path) -> None:
    with suppress(OSError, ValueError, KeyError):
        best = json.loads((run / CHECKPOINTS / BEST_FILE).read_bytes())
        if (history := RunHistory.of(run / MODEL)) and best["step"] < history.step:
            logger.info(
                f"This exports the last step, {history.step}. The best {best['metric']} was that "
                f"of {run / CHECKPOINTS / best['checkpoint']}, which can be exported too."
            )


def _write(
    source: ModelSource, history: RunHistory | None, dtype: str, folder: Path, scratch: Path
) -> ExportCheck:
    is_language, trusts = source.head_kind == "language", source.settings.trust_remote_code
    texts = []
    if history is not None and is_language:
        texts = serving.sample_tokens(source, history, _PROBE_SAMPLES, _PROBE_TOKENS)
    probe = Probe(source, texts, with_image=_adapts_tower(source))
    dtype = _base_precision(source, history) if dtype == "auto" else dtype
    if source.adapter_dir is not None or quantization_method(source.architecture):
        trained, base = weights.merge(source, scratch / "merged", probe)
        source = open_saved(scratch / "merged", trusts)
    else:
        trained, base = probe(load_plain(source)), None
    weights.write_rounded(source, folder, dtype)
    exported = probe(load_plain(open_saved(folder, trusts)))
    if not exported.isfinite().all():
        raise InputError(f"In {dtype}, the model's outputs are not finite. Use --dtype float32.")
    from_base = None if base is None else float((exported - base).abs().max())
    check = ExportCheck(float((exported - trained).abs().max()), from_base, dtype)
    count = probe.num_text_tokens or len(trained)
    return _with_token_figures(check, trained[-count:], exported[-count:]) if is_language else check


def _with_token_figures(check: ExportCheck, trained: Tensor, exported: Tensor) -> ExportCheck:
    pairs = (
        (a.double().log_softmax(0), b.double().log_softmax(0))
        for a, b in zip(trained, exported, strict=True)
    )
    kl = sum(float(log_p.exp() @ (log_p - log_q)) for log_p, log_q in pairs) / len(trained)
    same = float((trained.argmax(1) == exported.argmax(1)).double().mean())
    return replace(check, rounding_kl=kl, same_top_token=same, num_tokens=len(trained))


def _base_precision(source: ModelSource, history: RunHistory | None) -> str:
    """An adapter's config is its base's. A run's own model is in float32, whatever its base was."""
    if source.adapter_dir is not None or history is None:
        return precision_of(source)
    if (stated := history.base_precision) not in DTYPES:
        logger.warning(f"The precision of {history.base} is not known, so pass --dtype to have it.")
    return stated if stated and stated in DTYPES else precision_of(source)


def _adapts_tower(source: ModelSource) -> bool:
    """Text alone would not show whether such an adapter was merged."""
    if source.processor is None or source.adapter_dir is None:
        return False
    skeleton = source.skeleton(source.language_class, source.architecture)
    tower = tuple(f"{name}." for name in tower_modules(skeleton))
    return any(name.startswith(tower) for name in adapter_tensor_names(source.adapter_dir))


def _describe(
    source: ModelSource, history: RunHistory | None, check: ExportCheck, folder: Path, name: str
) -> None:
    """Add what only the run knows: how to prompt the model, and its card."""
    if history is None:
        return
    is_language = has_defaults = source.head_kind == "language"
    if is_language:
        serving.write_generation_config(source, history, folder)
        has_defaults = serving.write_chat_template(source, history, folder)
    card = model_card(
        history, name, check.describe(), is_language=is_language, has_defaults=has_defaults
    )
    (folder / "README.md").write_text(card, encoding="utf-8")
