"""Trying a vLLM server without sending it weights: another run may be using it."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from thinkrl.algorithms.base import Algorithm
from thinkrl.data.batch import Batch
from thinkrl.data.records import Task, Trace
from thinkrl.diagnostics.checking.result import Item
from thinkrl.integration.vllm_client import Prompt, VLLMClient
from thinkrl.models.loading.source import ModelSource
from thinkrl.rollouts.config import RolloutConfig
from thinkrl.sampling.probe import explained_gap
from thinkrl.sampling.vllm import check_server
from thinkrl.utils.errors import ThinkRLError
from thinkrl.utils.tokenizer import find_stop_tokens

_PATIENCE = 15.0
_NUM_COMPARED = 8


class Served(NamedTuple):
    """The verdict on a server, and its seconds per answer if it gave any."""

    item: Item
    seconds_per_answer: float | None = None


def try_server(
    rollout: RolloutConfig,
    model: ModelSource,
    algorithm: Algorithm[Any],
    tasks: Sequence[Task],
    longest: int,
) -> Served:
    """Check how the server was started, time an answer to each task, and score some of them."""
    patience = min(rollout.vllm.startup_timeout, _PATIENCE)
    settings = rollout.vllm.model_copy(update={"startup_timeout": patience})
    stop_tokens = sorted(find_stop_tokens(model.tokenizer, [model.architecture.get_text_config()]))
    # Without top-p and the like, under which vLLM's log-probs are not comparable.
    options: dict[str, Any] = {
        "max_new_tokens": rollout.max_new_tokens,
        "temperature": rollout.temperature,
        "stop_tokens": stop_tokens,
        "stop": rollout.stop[:4],
    }
    prompts = [Prompt(task.prompt_ids, seed=seed, **options) for seed, task in enumerate(tasks)]

    def ask() -> tuple[list[Trace], float, float]:
        check_server(settings, longest + rollout.max_new_tokens)
        with VLLMClient(settings, max_concurrent=rollout.max_concurrent or 256) as client:
            info, started = client.info(), time.perf_counter()
            answers = client.generate(prompts)
            seconds = (time.perf_counter() - started) / len(prompts)
        traces = [
            Trace(
                task.prompt_ids + answer.token_ids,
                (False,) * len(task.prompt_ids) + (True,) * len(answer.token_ids),
                (0.0,) * len(task.prompt_ids) + answer.logprobs,
            )
            for task, answer in zip(tasks[:_NUM_COMPARED], answers, strict=False)
        ]
        limit = explained_gap([info.dtype, model.compute_dtype], info.is_quantized)
        return traces, seconds, settings.max_gap or limit

    try:
        traces, seconds, limit = algorithm.engine.ranks.on_main(ask, "trying vLLM")
    except ThinkRLError as error:
        return Served(Item("vLLM", "fault", str(error)))
    if max(max(trace.token_ids) for trace in traces) >= _vocab_size(model):
        text = "The server writes tokens that model.name lacks. Serve that model."
        return Served(Item("vLLM", "fault", text))
    rows = Batch.from_traces(traces, temperature=torch.full((len(traces),), rollout.temperature))
    gaps = algorithm.logprobs(rows).cpu() - rows["sampler_logprobs"]
    gap = float(gaps[rows["loss_mask"]].abs().mean())
    text = f"Its log-probs and the trainer's differ by {gap:.1e} per token; the limit is {limit:g}."
    if gap <= limit:
        return Served(Item("vLLM", "ok", text), seconds)
    text += (
        "\nThat is harmless if it holds other weights of the same model, such as an earlier run's: "
        "a run sends its own, and stops if a gap remains. Otherwise, serve model.name."
    )
    return Served(Item("vLLM", "warning", text), seconds)


def _vocab_size(model: ModelSource) -> int:
    return max(len(model.tokenizer), int(model.architecture.get_text_config().vocab_size))
