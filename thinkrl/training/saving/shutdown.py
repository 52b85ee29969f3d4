"""What a run leaves when it ends, whether it has finished, failed or been stopped."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from thinkrl.algorithms.base import Algorithm, Saveable
from thinkrl.config.run_layout import REPORT
from thinkrl.data.prompt_format import note_prompt_format
from thinkrl.models.loading.pretrained_config import ADAPTER_CONFIG
from thinkrl.models.loading.quiet import without_bars
from thinkrl.models.loading.source import ModelSource
from thinkrl.models.policies.transformer import TransformerPolicy
from thinkrl.peft.adapters import QUANTIZED_MARK, adapter_method
from thinkrl.peft.base_fingerprint import record_base
from thinkrl.training.saving.run_folder import RunFolder
from thinkrl.training.saving.sharded_model import ModelFiles
from thinkrl.training.schema import Config, find_algorithm
from thinkrl.utils.errors import StoppedError, ThinkRLError, describe_exception
from thinkrl.utils.files import atomic_folder, explaining_writes
from thinkrl.utils.logging import logger
from thinkrl.utils.stopping import ForcedStop, stoppable

WriteReport = Callable[[Sequence[Path], Path], object]
"""Takes run folders, and the page to write of them."""


def save_outputs(
    algorithm: Algorithm[Any],
    run: RunFolder,
    config: Config,
    model: ModelSource,
    base: str | None,
    step: int,
) -> None:
    """Write the final weights. `model/` comes last, as it marks a run as finished."""
    outputs = {k: v for k, v in algorithm.outputs().items() if k not in run.finished_outputs}
    run.set_aside(outputs, step)
    for name in sorted(outputs, key=lambda name: name == run.model_dir.name):
        write = partial(_write_output, config=config, model=model, base=base)
        output, engine = outputs[name], algorithm.engine
        with engine.unsharded(output, to_save=True) as whole:
            if (
                whole is not output
                and isinstance(output, TransformerPolicy)
                and not output.is_adapted
            ):
                _save_together(ModelFiles(output.model, engine), whole, write, run, name)
            else:
                run.write(partial(save_output, whole, run.path / name, config, model, base), name)


def _save_together(
    files: ModelFiles, policy: Any, write: Callable[[Any, Path], None], run: RunFolder, name: str
) -> None:
    """Have each rank write its share of the weights, and the main one the rest of a policy."""
    path, ranks, phase = run.path / name, run.ranks, f"writing to {run.path / name}"
    with ExitStack() as staging, files.in_place_of(policy.model):
        begin = explaining_writes(path)(lambda: staging.enter_context(atomic_folder(path)))
        folder = ranks.on_main(begin, phase)
        ranks.all_gather(explaining_writes(path)(partial(files.write_own, folder)), phase)
        run.write(partial(write, policy, folder), name)
        run.write(staging.close, name)


def save_output(
    output: Saveable, folder: Path, config: Config, model: ModelSource, base: str | None = None
) -> None:
    """Write one of an algorithm's outputs, with the tokenizer and any processor.

    An adapter also gets `base`, the fingerprint of the weights that the run loaded.
    """
    with atomic_folder(folder) as staging:
        _write_output(output, staging, config, model, base)


def _write_output(
    output: Saveable, folder: Path, config: Config, model: ModelSource, base: str | None
) -> None:
    if find_algorithm(config.algorithm.name).policy_class.head_kind == "scalar":
        note_prompt_format(model.tokenizer, config.data)
    with without_bars():
        output.save_pretrained(folder)
    model.save_preprocessors(folder)
    if (folder / ADAPTER_CONFIG).is_file():
        record_base(folder, model, base)
    if getattr(output, "is_adapted", False) and adapter_method(model, config.peft) == "qlora":
        (folder / QUANTIZED_MARK).touch()


@contextmanager
def shutting_down(run: RunFolder, write_report: WriteReport) -> Iterator[None]:
    """After the block, finish any checkpoint and write the report, unless a second signal comes.

    An error of ThinkRL's own is also told which step is saved.
    """
    try:
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            if isinstance(error, ForcedStop):
                raise
            _finish_checkpoint(run, error)
            # A launcher ends all ranks when the first exits. After other errors, some may be gone.
            _report(run, write_report, together=isinstance(error, StoppedError))
            step = run.checkpoints.newest_step
            if step is not None and isinstance(error, ThinkRLError):
                error.args = (f"{error}\nStep {step} is saved: add --resume to go on from there.",)
            raise
        _report(run, write_report, together=True)
    except ForcedStop:
        run.checkpoints.abandon()
        raise
    _raise_late_signal(run)


def _raise_late_signal(run: RunFolder) -> None:
    """Raise for a signal that came too late to stop the run, so that its caller stops too."""
    try:
        with stoppable():
            run.ranks.check_signals()
    except StoppedError as error:
        raise StoppedError(
            f"{error} The run has finished all the same, and its model is in {run.model_dir}."
        ) from None


def _finish_checkpoint(run: RunFolder, cause: BaseException) -> None:
    try:
        run.checkpoints.wait()
    except Exception as error:
        if str(error) != str(cause):
            logger.warning(f"The last checkpoint was not saved. {error}")


def _report(run: RunFolder, write_report: WriteReport, *, together: bool) -> None:
    def write() -> None:
        try:
            if run.has_trained():
                write_report([run.path], run.path / REPORT)
        except Exception as error:
            logger.warning(
                f"Could not write {run.path / REPORT} ({describe_exception(error)}). "
                f"Try again with: thinkrl report {run.path}"
            )

    if together:
        run.ranks.on_main(write, "writing the report")
    elif run.ranks.is_main:
        write()
