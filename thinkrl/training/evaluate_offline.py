"""`thinkrl.evaluate` under an offline algorithm: its own loss and accuracy on held-out rows."""

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from thinkrl.algorithms.base import Algorithm
from thinkrl.config.files import read_config
from thinkrl.config.run_layout import CONFIG
from thinkrl.data.batch import Batch
from thinkrl.data.records import Example
from thinkrl.engine.ddp import DDPEngine
from thinkrl.engine.ranks import ALONE
from thinkrl.evaluation import folder
from thinkrl.evaluation.metrics import compare, estimates
from thinkrl.evaluation.rows import evaluation_items
from thinkrl.models.compatibility import check_pairing, open_paired
from thinkrl.models.config import ModelConfig
from thinkrl.models.loading.source import ModelSource
from thinkrl.models.policies.transformer import TransformerPolicy
from thinkrl.peft.adapters import load_for_inference
from thinkrl.rollouts.command_config import CommandConfig, recorded_settings, trained_model
from thinkrl.rollouts.metrics import items_by_source, length_accuracy
from thinkrl.training.building import example_renderer, load_policy
from thinkrl.training.compatibility import asked_by_run
from thinkrl.training.fingerprints.inputs import check_model
from thinkrl.training.job import Job
from thinkrl.training.run_split import split_of
from thinkrl.training.schema import Config, find_algorithm
from thinkrl.training.teaching import TeacherSource, open_teacher
from thinkrl.utils.digests import digest_of_job
from thinkrl.utils.errors import InputError
from thinkrl.utils.logging import logger
from thinkrl.utils.memory import explaining_memory

_ROWS_AT_A_TIME = 64
_FOLLOWING = {"reference_sync_every", "reference_sync_rate"}
_SAMPLING_SECTIONS = ("rewards", "rollout", "server")


class OfflineEvalConfig(CommandConfig):
    """The sections that such an evaluation reads, beside `algorithm` and `peft`."""

    model: ModelConfig
    reference: ModelConfig | None = None
    """The model that training began with, for a loss such as DPO's. By default, the config's."""


class _MeasuringEngine(DDPEngine):
    """Has no optimiser, as a model that is loaded for inference may have no weight to train."""

    def __init__(self, *_: object) -> None:
        self.ranks = ALONE


def is_offline(values: Mapping[str, Any]) -> bool:
    """Return whether a config names an offline algorithm, and asks for no sampled completions."""
    section = values.get("algorithm")
    name = (
        section.get("name") if isinstance(section, Mapping) else getattr(section, "name", section)
    )
    if not isinstance(name, str) or any(values.get(key) is not None for key in _SAMPLING_SECTIONS):
        return False
    return find_algorithm(name).data_kind != "prompts"


def evaluate_offline(values: Mapping[str, Any], out: Path, baseline: Path | None) -> dict[str, Any]:
    """Measure the rows of `data.eval` as training does, write `out`, and return its summary."""
    config = OfflineEvalConfig.from_mapping(values)
    training = Config.from_mapping({k: v for k, v in values.items() if k in Config.model_fields})
    settings = trained_model(config.model)
    reference = config.reference or settings if training.algorithm.needs_reference else None
    config = config.model_copy(update={"model": settings, "reference": reference})
    with folder.claim_folder(out) as kept, ExitStack() as cleanup:
        model = _open(training, settings)
        examples, num_trained = evaluation_items(
            config, settings, example_renderer(training, model), split_of
        )
        name, recorded = training.algorithm.name, _settings(config, training)
        earlier = baseline and folder.read_baseline(baseline, [e.row for e in examples], name)
        asked = ([trace.token_ids for trace in e.traces] + [e.rewards] for e in examples)
        rows = kept.resume(digest_of_job(recorded, asked))
        with explaining_memory("sampling or scoring"):
            teacher = open_teacher(training, model, Job(ALONE, "single"), cleanup)
            algorithm = _load_algorithm(training, model, config, teacher)
            while part := examples[len(rows) : len(rows) + _ROWS_AT_A_TIME]:
                new = [
                    folder.row_header(e.row) | {"figures": _measure(algorithm, [e])} for e in part
                ]
                kept.add(new)
                rows += new
                logger.info(f"Evaluated {len(rows)} of {len(examples)} rows.")
            figures = _figures(_measure(algorithm, examples), [row["figures"] for row in rows])
            sources = {
                name: {
                    "rows": len(own),
                    "figures": _figures(_measure(algorithm, items), [r["figures"] for r in own]),
                }
                for (name, own), items in zip(
                    folder.rows_by_source(rows).items(),
                    items_by_source(examples).values(),
                    strict=True,
                )
            }
        summary = {"rows": len(rows), "trained_rows": num_trained, "figures": figures}
        summary |= {"sources": sources} if sources else {}
        if earlier:
            summary["comparison"] = _comparison(rows, figures, earlier, recorded)
        summary |= folder.provenance(recorded)
        folder.write_summary(out, summary)
        kept.finish()
    return summary


def _open(training: Config, settings: ModelConfig) -> ModelSource:
    asked = asked_by_run(training, "single")
    model = open_paired(settings, asked)
    check_pairing(model, asked)
    training.algorithm.check_model(model)
    name = training.algorithm.name
    if find_algorithm(name).policy_class.head_kind == "language" != model.head_kind:
        raise InputError(f"{name} measures a language model, and {settings.name} is a classifier.")
    return model


def _settings(config: OfflineEvalConfig, training: Config) -> dict[str, Any]:
    settings = recorded_settings(config)
    del settings["rollout"]
    settings["train"] = training.train.model_dump(include={"seed", "steps", "max_length"})
    return settings | training.model_dump(mode="json", include={"algorithm", "peft"}, fallback=repr)


def _load_algorithm(
    training: Config, model: ModelSource, config: OfflineEvalConfig, teacher: TeacherSource | None
) -> Algorithm[Any]:
    logger.info(f"Loading {model.settings.name} on {model.device}.")
    algorithm_class = find_algorithm(training.algorithm.name)
    policy = algorithm_class.make_policy(
        load_for_inference(model, algorithm_class.policy_class.head_kind),
        model,
        fast_path=model.settings.fast_path,
        compute_dtype=model.compute_dtype,
    )
    return algorithm_class(
        policy,
        config.reference and _load_reference(training, config.reference, model, config.run),
        **({} if teacher is None else teacher.load(policy)),
        max_tokens_per_microbatch=training.train.max_tokens_per_microbatch,
        seed=training.train.seed,
        make_engine=_MeasuringEngine,
        **training.algorithm.model_dump(exclude_unset=True, exclude=_FOLLOWING),
    )


def _load_reference(
    training: Config, reference: ModelConfig, model: ModelSource, run: Path | None
) -> TransformerPolicy:
    """Load it as training does, as any new weights, such as an adapter's, are a part of it."""
    beside = model.settings.model_dump(include={"device", "device_map", "dtype"})
    reference = trained_model(reference).model_copy(update=beside)
    source = ModelSource.open(reference, key="reference.name")
    policy = load_policy(training.model_copy(update={"model": reference}), source)
    if run is not None and reference.name == read_config(run / CONFIG)["model"]["name"]:
        check_model(run, source)
    return policy


def _measure(algorithm: Algorithm[Any], examples: Sequence[Example]) -> dict[str, float]:
    metrics = algorithm.evaluate(Batch.from_examples(examples))
    if algorithm.data_kind == "pairs":
        metrics["length_accuracy"] = length_accuracy(examples)
    return {name: value for name, value in metrics.items() if math.isfinite(value)}


def _figures(whole: Mapping[str, float], rows: Sequence[Mapping[str, float]]) -> dict[str, Any]:
    """Return the figures of all rows together. Those that are a mean over rows get an interval."""
    by_row, figures = estimates(rows), {}
    for name, value in whole.items():
        mean = by_row.get(name, {}).get("mean")
        is_mean = mean is not None and math.isclose(mean, value, rel_tol=1e-4, abs_tol=1e-5)
        interval = by_row[name] if is_mean else {"low": None, "high": None, "rows": len(rows)}
        figures[name] = {**interval, "mean": value}
    return figures


def _comparison(
    rows: Sequence[Mapping[str, Any]],
    figures: Mapping[str, Any],
    baseline: folder.Baseline,
    settings: Mapping[str, Any],
) -> dict[str, Any]:
    theirs = baseline.summary["settings"]
    changed = [key for key in ("algorithm", "reference") if theirs.get(key) != settings[key]]
    folder.warn_of_differences(changed)
    paired = compare([r["figures"] for r in rows], [r["figures"] for r in baseline.rows])
    differences = {}
    for name, figure in figures.items():
        if (other := baseline.summary["figures"].get(name)) is not None:
            is_paired = figure["low"] is not None and other["low"] is not None
            gain = {**figure, "mean": figure["mean"] - other["mean"], "low": None, "high": None}
            differences[name] = paired[name] if is_paired else gain
    return {"baseline": str(baseline.path), "differences": differences}
