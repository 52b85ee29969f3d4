"""The verdict on vLLM. Only a colocated server is sent weights: others may be in use."""

import time
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any

import torch

from thinkrl.algorithms.base import Algorithm
from thinkrl.data.batch import Batch
from thinkrl.data.records import Task, Trace
from thinkrl.diagnostics.checking.result import Item, verdict
from thinkrl.integration.vllm_client import Completion, VLLMClient
from thinkrl.models.loading.source import ModelSource
from thinkrl.rollouts.config import RolloutConfig
from thinkrl.sampling.probe import explained_gap
from thinkrl.sampling.sampler import Request, SamplingParams
from thinkrl.sampling.vllm import as_prompt, check_server
from thinkrl.utils.errors import ThinkRLError
from thinkrl.utils.tokenizer import find_stop_tokens

_STARTUP_TIMEOUT = 15.0
_NUM_COMPARED = 8


def colocated_server(metrics: Mapping[str, float]) -> Item:
    """Report on the server that has sampled the step. Any fault of it would have ended that."""
    text = (
        f"It started, took the weights in {metrics['time/sync']:.1f} s, sampled, and fell asleep. "
        f"On the probe, its log-probs and the trainer's differ by {metrics['sync/gap']:.1e}."
    )
    return Item("vLLM", "ok", text)


def try_server(
    rollout: RolloutConfig,
    model: ModelSource,
    algorithm: Algorithm[Any],
    tasks: Sequence[Task],
    longest: int,
) -> tuple[Item, float | None]:
    """Check how the servers were started, have each engine complete each task, and score some.

    Returns:
        The verdict on the worst engine, and the seconds per completion if they wrote any.
    """
    timeout = min(rollout.vllm.startup_timeout, _STARTUP_TIMEOUT)
    settings = rollout.vllm.model_copy(update={"startup_timeout": timeout})
    text_config = model.architecture.get_text_config()
    stop_tokens = find_stop_tokens(model.tokenizer, [text_config])
    # Without top-p and the like, under which vLLM's log-probs are not comparable.
    params = SamplingParams(
        max_new_tokens=rollout.max_new_tokens, temperature=rollout.temperature, stop=rollout.stop
    )
    requests = [Request(task.prompt_ids, params, seed) for seed, task in enumerate(tasks)]
    prompts = [as_prompt(request, stop_tokens) for request in requests]

    def ask() -> tuple[dict[str, list[Trace]], float, float]:
        check_server(settings, longest + rollout.max_new_tokens)
        with VLLMClient(settings, max_concurrent=rollout.max_concurrent or 256) as client:
            info, started = client.info(), time.perf_counter()
            completions = client.generate(prompts, everywhere=True)
            seconds = (time.perf_counter() - started) / len(completions)
            names = [engine.connection.name for engine in client.engines]
        traces = {
            name: list(map(_trace, tasks[:_NUM_COMPARED], completions[place * len(tasks) :]))
            for place, name in enumerate(names)
        }
        limit = explained_gap([info.dtype, model.compute_dtype], info.is_quantized)
        return traces, seconds, settings.max_gap or limit

    try:
        traces, seconds, limit = algorithm.engine.ranks.on_main(ask, "trying vLLM")
    except ThinkRLError as error:
        return Item("vLLM", "fault", str(error)), None
    vocab_size = max(len(model.tokenizer), text_config.vocab_size)
    gaps = {}
    for name, own in traces.items():
        if max(max(trace.token_ids) for trace in own) >= vocab_size:
            text = f"{name} writes tokens that model.name lacks. Serve that model."
            return Item("vLLM", "fault", text), None
        columns = {k: torch.full((len(own),), v) for k, v in rollout.batch_columns().items()}
        rows = Batch.from_traces(own, **columns)
        differences = algorithm.logprobs(rows).cpu() - rows["sampler_logprobs"]
        gaps[name] = float(differences[rows["loss_mask"]].abs().mean())
    worst, gap = max(gaps.items(), key=itemgetter(1))
    text = f"Its log-probs and the trainer's differ by {gap:.1e} per token; the limit is {limit:g}."
    if len(gaps) > 1:
        text = f"{worst} has the largest gap of {len(gaps)} engines. {text}"
    advice = (
        "That is harmless if it holds other weights of the same model, such as an earlier run's: "
        "a run sends its own, and stops if a gap remains. Otherwise, serve model.name."
    )
    return verdict("vLLM", text, gap <= limit, "warning", advice), seconds


def _trace(task: Task, completion: Completion) -> Trace:
    return Trace(
        task.prompt_ids + completion.token_ids,
        (False,) * len(task.prompt_ids) + (True,) * len(completion.token_ids),
        (0.0,) * len(task.prompt_ids) + completion.logprobs,
    )
