"""Where an evaluation's completions come from: the runner of a local model, or a chat server."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

from thinkrl.data.records import Task, Trace, answered
from thinkrl.data.rendering import Renderer
from thinkrl.data.server_prompts import ServerRenderer, for_a_server
from thinkrl.evaluation.config import EvalConfig
from thinkrl.evaluation.metrics import Sample
from thinkrl.integration.chat.client import ChatClient, ChatError
from thinkrl.integration.http.client import map_in_threads
from thinkrl.rollouts.base import Seeds
from thinkrl.rollouts.inference import open_runner
from thinkrl.rollouts.runner import RolloutRequest
from thinkrl.sampling.sampler import SamplingParams
from thinkrl.utils.errors import InputError
from thinkrl.utils.logging import WarnOnce

Complete = Callable[[Sequence[Task], Seeds], list[list[Sample]]]
"""Returns an unscored sample for each seed of each task. A failed one has `failures`."""


def open_completions(config: EvalConfig, cleanup: ExitStack) -> tuple[Renderer[Task], Complete]:
    """Return what renders the tasks, and what completes them. Nothing costly happens yet."""
    params = config.rollout.params()
    if config.server is not None:
        client = cleanup.enter_context(closing(ChatClient(config.server)))
        return ServerRenderer(config.data), partial(_ask_server, client, params, WarnOnce())
    assert config.model is not None  # nosec B101
    rollout, runner = open_runner(config.model, config, cleanup)

    def complete(tasks: Sequence[Task], seeds: Seeds) -> list[list[Sample]]:
        return [
            [Sample(e, len(e.task.prompt_ids), len(e.completion_ids)) for e in group]
            for group in runner.run(RolloutRequest(rollout, tasks, params, seeds))
        ]

    return rollout.renderer, complete


def _ask_server(
    client: ChatClient, params: SamplingParams, warn: WarnOnce, tasks: Sequence[Task], seeds: Seeds
) -> list[list[Sample]]:
    """A chat server takes messages and returns text, so no rollout runs and no tokens are kept."""

    def ask(work: tuple[Task, int]) -> Sample:
        task, seed = work
        try:
            reply = client.complete(
                for_a_server(task.messages),
                temperature=params.temperature,
                max_new_tokens=params.max_new_tokens,
                top_p=params.top_p,
                stop=params.stop,
                seed=seed,
            )
        except ChatError as error:
            if error.is_general:
                raise InputError(f"server: {error}.") from error
            warn("failed", f"{task.row.place}: {error}. Such completions get no score.")
            failed = replace(answered(task, "", Trace((), ())), failures={"server": str(error)})
            return Sample(failed, None, None)
        is_cut_off = reply.finish_reason == "length"
        trace = Trace((), (), finish_reason="length" if is_cut_off else "stop_token")
        episode = answered(task, reply.text, trace)
        return Sample(episode, reply.prompt_tokens or None, reply.completion_tokens or None)

    work = [(task, seed) for task, own in zip(tasks, seeds, strict=True) for seed in own]
    samples = iter(map_in_threads(ask, work, client.config.max_concurrent))
    return [[next(samples) for _ in own] for own in seeds]
