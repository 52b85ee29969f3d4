"""One function per command. Each reads its input before it waits for torch to load."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from thinkrl.config.command_inputs import read_for_training, read_inputs
from thinkrl.config.files import ConfigSource, Overrides, read_config
from thinkrl.utils.errors import InputError
from thinkrl.utils.row_files import check_format
from thinkrl.utils.stopping import exit_as_error

if TYPE_CHECKING:
    from thinkrl.data.records import Episode
    from thinkrl.diagnostics.checking.result import CheckResult
    from thinkrl.diagnostics.planning.result import Plan
    from thinkrl.training.exporting.api import ExportCheck
    from thinkrl.training.result import TrainResult
    from thinkrl.training.schema import Config

Model: TypeAlias = Any
"""A hub id, a folder, a loaded model, or a `model` section."""
Rows: TypeAlias = str | Path | Iterable[Any]
"""What `data.train` takes: a name, a source, a `datasets` set or an iterable of dicts."""


def load_config(config: ConfigSource, overrides: Overrides = ()) -> "Config":
    """Read and validate a config. Any loaded model or rows are stored in its run folder.

    Args:
        config: A YAML file, a dict or a config object.
        overrides: `["train.steps=5"]`, with values read as YAML, or `{"train.steps": 5}`.

    Raises:
        InputError: Names each faulty key and its fix.
    """
    values = read_config(config, overrides)
    from thinkrl.training.inputs.storing import stored_in_run

    with stored_in_run(values, keep=True) as values:
        return _validated(values)


def train(
    config: "ConfigSource | None" = None,
    overrides: Overrides = (),
    *,
    resume: bool | str | Path = False,
    progress: bool = True,
    callbacks: Sequence[Any] = (),
) -> "TrainResult":
    """Train a model as a config describes, and write the run folder.

    Under `torchrun` or `accelerate launch`, every process calls it, and all get the result.
    While it trains in the main thread, SIGINT, SIGTERM and SIGHUP save and stop the run.

    Args:
        config: A YAML file, a dict or a config object. A dict may hold functions as rewards, a
            `datasets` set or any iterable of dicts as rows, one of peft's configs, and a loaded
            model, which gets the trained weights at the end.
        overrides: `["train.steps=5"]`, with values read as YAML, or `{"train.steps": 5}`.
        resume: Continue from the newest checkpoint in `train.output_dir`, or in this run
            folder, whose own config is then the default.
        progress: Show a progress bar on standard error, or in the notebook.
        callbacks: `Callback` objects, or transformers' `TrainerCallback`s, after the config's own.

    Raises:
        InputError: A fault in the config, the data or a reward. Where possible, it is found
            before the model loads.
        StoppedError: A signal has stopped the run, or came while it was finishing.
        ThinkRLError: Another fault that can be explained, such as a full disk.
    """
    with exit_as_error():
        values, is_resumed = read_for_training(config, overrides, resume), bool(resume)
        from thinkrl.diagnostics.diagnosis import Diagnosis
        from thinkrl.diagnostics.report.page import write_report
        from thinkrl.training.callbacks.config import with_callbacks
        from thinkrl.training.inputs.models import load_trained, refuse_frozen_layers
        from thinkrl.training.inputs.storing import loaded_model, stored_in_run
        from thinkrl.training.run import run_training

        model = loaded_model(values)
        if values.get("peft") is None:
            refuse_frozen_layers(model)
        with stored_in_run(with_callbacks(values, callbacks), resume=is_resumed) as stored:
            settings = _validated(stored)
            result = run_training(
                settings, Diagnosis, write_report, resume=is_resumed, progress=progress
            )
        if model is not None:
            load_trained(model, result.model_dir)
        return result


def check(config: ConfigSource, overrides: Overrides = ()) -> "CheckResult":
    """Rehearse a run: read all its data, test its model, and take one small step.

    Nothing is written, and no server is sent weights. Rewards are called as in a run.

    Args:
        config: As for `train`.
        overrides: As for `train`.

    Raises:
        InputError: The config itself is not valid. Every other fault is in the result.
    """
    with _stored(read_config(config, overrides)) as values:
        settings = _validated(values)
        from thinkrl.diagnostics.checking.api import rehearse
        from thinkrl.diagnostics.checking.result import CheckResult

        return CheckResult(tuple(rehearse(settings)))


def plan(
    config: ConfigSource,
    overrides: Overrides = (),
    *,
    gpus: int = 1,
    gpu_memory: float | None = None,
    prompt_length: int | None = None,
) -> "Plan":
    """Tell whether a run fits some hardware, by simulating its largest step on sizes alone.

    Only the model's config is read: no weights and no data. No GPU is needed.

    Args:
        config: As for `train`.
        overrides: As for `train`.
        gpus: The number of cards; 0 for this machine's CPU.
        gpu_memory: The size of each card in GiB, as `nvidia-smi` has it.
        prompt_length: The tokens of the longest prompt. By default 256.

    Raises:
        InputError: The config is not valid, or could not run on any card.
    """
    with _stored(read_config(config, overrides)) as values:
        settings = _validated(values)
        from thinkrl.diagnostics.planning.api import make_plan

        return make_plan(settings, gpus=gpus, gpu_memory=gpu_memory, prompt_length=prompt_length)


def evaluate(
    config: ConfigSource,
    overrides: Overrides = (),
    *,
    out: str | Path,
    model: Model | None = None,
    data: Rows | None = None,
    baseline: str | Path | None = None,
    depths: str | Sequence[int] | None = None,
) -> dict[str, Any]:
    """Sample and score completions of the held-out rows, write `out`, and return its summary.

    Under an offline algorithm, its own loss is measured instead, unless the config or the
    overrides have `rewards`, `rollout` or `server`. An interrupted call resumes where it was.

    Args:
        config: As for `train`, or a run folder, which stands for the model that it trained.
        overrides: As for `train`.
        out: A new or empty folder.
        model: A hub id, a folder, a run folder or a loaded model, in place of the config's.
        data: The rows, in place of `data.eval`. All are evaluated.
        baseline: The folder of an earlier evaluation on the same rows, to compare with.
        depths: Evaluate a looped model at each of these depths, or at `all`. The summaries are
            then under `depths`, by depth.

    Raises:
        InputError: A fault in the input. Where possible, it is found before the model loads.
    """
    values, start = read_inputs(config, overrides, model=model, data=data)
    if model and values.get("server") is not None:
        raise InputError(
            "The config names a server, which --model cannot replace. Add server=null."
        )
    earlier = None if baseline is None else _path(baseline)
    from thinkrl.evaluation.depths import evaluate_depths
    from thinkrl.evaluation.evaluate import evaluate_rows
    from thinkrl.training.evaluate_offline import evaluate_offline, is_offline
    from thinkrl.training.run_split import split_of

    if depths is None and is_offline(values):
        with _stored({"reference": start, **values}, out) as values:
            return evaluate_offline(values, _path(out), earlier)
    values.pop("reference", None)
    with _stored(values, out) as values:
        if depths is None:
            return evaluate_rows(values, _path(out), earlier, split_of)
        chosen = depths if isinstance(depths, str) else ",".join(map(str, depths))
        return evaluate_depths(values, chosen, _path(out), earlier, split_of)


def generate(
    config: "ConfigSource | None" = None,
    overrides: Overrides = (),
    *,
    model: Model | None = None,
    prompts: Sequence[str] = (),
    images: Sequence[str | Path] = (),
    data: Rows | None = None,
    samples: int = 1,
    out: str | Path | None = None,
) -> "list[Episode]":
    """Return unscored episodes for each prompt, in order. The text of each is its `completion`.

    Args:
        config: As for `evaluate`. Its `rollout` section says how to sample.
        overrides: As for `train`.
        model: As for `evaluate`. With it, there need be no config.
        prompts: The texts to complete.
        images: Files that a vision-language model sees with each of `prompts`.
        data: A data set of prompts, in place of `prompts`.
        samples: Completions per prompt.
        out: A new .jsonl, .json, .csv or .parquet file for the rows with their completions. It
            appears once all are done, and an interrupted call resumes where it was.
    """
    return list(stream_completions(config, overrides, model, prompts, images, data, samples, out))


def stream_completions(
    config: "ConfigSource | None",
    overrides: Overrides,
    model: Model | None,
    prompts: Sequence[str],
    images: Sequence[str | Path],
    data: Rows | None,
    samples: int,
    out: str | Path | None,
) -> "Iterator[Episode]":
    """Return the episodes of `generate` as they come, so that the command need hold none."""
    values, _ = read_inputs(config, overrides, model=model, data=data)
    if "model" not in values:
        raise InputError("Name a model with --model, or a config with --config.")
    if bool(prompts) == (data is not None):
        raise InputError("Give either prompts with --prompt, or a data set with --data.")
    if samples < 1:
        raise InputError(f"samples is {samples}. Ask for 1 or more.")
    path = None if out is None else _new_file(out)
    from thinkrl.rollouts.generate import sample_completions

    with _stored(values, out) as values:
        yield from sample_completions(values, _texts(prompts), samples, _texts(images), path)


def score(
    data: Rows,
    reward: str | Callable[..., Any],
    overrides: Overrides = (),
    *,
    out: str | Path,
) -> list[dict[str, Any]]:
    """Score rows that hold a `completion`, and return the columns that each gained, in order.

    These are `reward`, which is None without a score, and any `reward_outcome` or `reward_failure`.

    Args:
        data: A file, a folder or a hub id.
        reward: A reward's name, `FILE.py:FUNCTION`, or the function itself.
        overrides: Such as `["rewards.0.timeout=30", "data.columns.completion=output"]`.
        out: A new .jsonl, .json, .csv or .parquet file for the rows with their scores. It appears
            once all are done, and an interrupted call resumes where it was.
    """
    path = _new_file(out)
    values = read_config({"data": {"eval": data}, "rewards": [reward]}, overrides)
    from thinkrl.rewards.score_rows import score_file

    with _stored(values, out) as values:
        return score_file(values, path)


def reason(
    config: ConfigSource,
    overrides: Overrides = (),
    *,
    out: str | Path,
    prompts: Sequence[str] = (),
    data: Rows | None = None,
) -> dict[str, Any]:
    """Search for solutions, write them and `tree.html` to `out`, and return its summary.

    Args:
        config: As for `evaluate`, with a `search` section.
        overrides: As for `train`.
        out: A new or empty folder.
        prompts: The questions, whose solutions are also returned, under `lines`. If there are
            none, the held-out rows are taken.
        data: The rows, in place of `data.eval`.
    """
    if prompts and data is not None:
        raise InputError("Give either questions with --prompt, or a data set with --data.")
    values, _ = read_inputs(config, overrides, data=data)
    from thinkrl.reasoning.reason import run_search
    from thinkrl.training.run_split import split_of

    with _stored(values, out) as values:
        return run_search(values, _path(out), _texts(prompts), split_of)


def label_steps(
    config: ConfigSource,
    overrides: Overrides = (),
    *,
    out: str | Path,
    data: Rows | None = None,
) -> dict[str, int]:
    """Label the steps of solutions to the training rows. An interrupted call resumes where it was.

    Args:
        config: As for `evaluate`, with a `labelling` section.
        overrides: As for `train`.
        out: A new .jsonl, .json, .csv or .parquet file. It appears once every problem is done.
        data: The problems, in place of `data.train`.

    Returns:
        The numbers of `problems`, `rows` and `labels`, and of the `rollouts` and `tokens` spent.
    """
    values, _ = read_inputs(config, overrides, train_data=data)
    path = _new_file(out)
    from thinkrl.reasoning.label_steps import write_labels
    from thinkrl.training.run_split import split_of

    with _stored(values, out) as values:
        return write_labels(values, path, split_of)


def rubrics(
    data: Rows,
    judge: Mapping[str, Any],
    *,
    out: str | Path,
    method: str = "both",
    prompt_column: str | None = None,
    completion_column: str = "completion",
) -> dict[str, int]:
    """Add rubrics and rubric rewards to a data set. An interrupted call resumes where it was.

    Args:
        data: The rows, as `data.train` would name them.
        judge: The judge's keys, such as `model` and `url`, and any `rubric`, `rubric_column` or
            `reference_column`.
        out: A new .jsonl, .json, .csv or .parquet file.
        method: The rewards to add: `explicit`, `implicit`, `both`, or `none` for rubrics only.
        prompt_column: The prompt, if its name is unusual.
        completion_column: The completion that is judged.

    Returns:
        The numbers of `rows`, and of those that `failed`.
    """
    from thinkrl.rewards.judging import label_rows

    with _stored({"data": {"train": data}}, out) as values:
        return label_rows.rubrics(
            values["data"]["train"],
            judge,
            out=out,
            method=method,
            prompt_column=prompt_column,
            completion_column=completion_column,
        )


def pairs(
    data: Rows,
    judge: Mapping[str, Any],
    *,
    out: str | Path,
    criteria: str | None = None,
    prompt_column: str | None = None,
    completion_column: str = "completion",
) -> dict[str, int]:
    """Turn several samples per prompt into preference pairs for DPO, judged in both orders.

    Args:
        data: The rows, as `data.train` would name them.
        judge: The judge's keys, such as `model` and `url`.
        out: A new .jsonl, .json, .csv or .parquet file.
        criteria: What to judge a completion by.
        prompt_column: The prompt, if its name is unusual.
        completion_column: The completion that is judged.

    Returns:
        The numbers of `pairs`, and of those that were `kept`, were `tied` or changed with the
        order, and `failed`.
    """
    from thinkrl.rewards.judging import label_rows

    with _stored({"data": {"train": data}}, out) as values:
        return label_rows.pairs(
            values["data"]["train"],
            judge,
            out=out,
            criteria=criteria,
            prompt_column=prompt_column,
            completion_column=completion_column,
        )


def export(
    run: str | Path,
    out: str | Path,
    *,
    dtype: str = "auto",
    push: str | None = None,
    public: bool = False,
    trust_remote_code: bool = False,
) -> "ExportCheck":
    """Write a model that is ready to serve, with any adapter merged, and check it.

    From a run, it gets a model card, and the run's prompt and decoding as its defaults.

    Args:
        run: A saved model or adapter, a checkpoint, or a run folder. For a run that has not
            finished, its newest checkpoint is taken.
        out: A new or empty folder. Nothing appears there unless the check passes.
        dtype: `float32`, `bfloat16`, `float16`, or `auto` for the precision of the base model.
        push: A repository of the Hugging Face hub to upload it to, as `USER/NAME`.
        public: Let anyone see that repository. By default it is private.
        trust_remote_code: Run Python code that comes with the model.
    """
    from thinkrl.training.exporting.api import export_run

    return export_run(
        _path(run),
        _path(out),
        dtype=dtype,
        push=push,
        public=public,
        trust_remote_code=trust_remote_code,
    )


def report(*runs: str | Path, out: str | Path | None = None) -> Path:
    """Write one offline page that shows runs, finished or live, and return its path.

    Args:
        *runs: Run folders. The others are compared with the first.
        out: By default `report.html` in the run folder, or `comparison.html` for several runs.
            It replaces no file but an earlier report.
    """
    from thinkrl.diagnostics.report import api

    return api.report(*runs, out=out)


def _validated(values: Mapping[str, Any]) -> "Config":
    from thinkrl.training.schema import Config

    return Config.from_mapping(values)


def _stored(
    values: dict[str, Any], out: str | Path | None = None
) -> AbstractContextManager[dict[str, Any]]:
    from thinkrl.training.inputs.storing import stored_beside

    return stored_beside(values, out)


def _path(name: str | Path) -> Path:
    return Path(name).expanduser()


def _new_file(out: str | Path) -> Path:
    check_format(path := _path(out))
    if path.exists():
        raise InputError(f"--out: {path} must be a new file. Choose another name.")
    return path


def _texts(given: str | Path | Sequence[str | Path]) -> list[str]:
    """One text is a sequence too, but is not meant as its letters."""
    return [str(given)] if isinstance(given, str | Path) else [str(text) for text in given]
