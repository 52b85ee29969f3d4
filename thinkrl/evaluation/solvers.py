"""What answers an evaluation's tasks: a model in this process, or a chat server."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Protocol

from thinkrl.data.records import Task, Trace, answered
from thinkrl.data.rendering import Renderer
from thinkrl.data.server_prompts import ServerRenderer, for_a_server
from thinkrl.evaluation.config import EvalConfig
from thinkrl.evaluation.metrics import Sample
from thinkrl.integration.chat.client import ChatClient, ChatConfig, ChatError
from thinkrl.integration.http.client import map_in_threads
from thinkrl.models.config import ModelConfig
from thinkrl.peft.adapters import usable_length
from thinkrl.rollouts.base import Seeds
from thinkrl.rollouts.building import make_rollout
from thinkrl.rollouts.command_config import load_sampler, open_to_sample
from thinkrl.sampling.sampler import Sampler
from thinkrl.utils.errors import InputError
from thinkrl.utils.logging import WarnOnce
from thinkrl.utils.memory import explaining_memory


class Solver(Protocol):
    """Answers tasks. Nothing costly happens before the first call.

    Attributes:
        renderer: Turns rows into the tasks that it takes.
    """

    renderer: Renderer[Task]

    def __call__(self, tasks: Sequence[Task], seeds: Seeds) -> list[list[Sample]]:
        """Return an unscored sample for each seed of each task. A failed one has `failures`."""

    def close(self) -> None:
        """Release connections."""


class LocalSolver:
    """A `Solver` that loads the model."""

    def __init__(self, model: ModelConfig, config: EvalConfig) -> None:
        self._config = config
        self._model = source = open_to_sample(model, config)
        self.renderer: Renderer[Task]
        self.renderer, self._rollout = make_rollout(
            source.tokenizer, config.data, config.rollout, usable_length(source), source.processor
        )

    def __call__(self, tasks: Sequence[Task], seeds: Seeds) -> list[list[Sample]]:
        with explaining_memory("sampling or scoring"):
            groups = self._rollout(tasks, self._sampler, self._config.rollout.params(), seeds)
        return [
            [Sample(e, len(e.task.prompt_ids), len(e.completion_ids)) for e in group]
            for group in groups
        ]

    def close(self) -> None:
        pass

    @cached_property
    def _sampler(self) -> Sampler:
        return load_sampler(self._model, self._config)


class ServerSolver:
    """A `Solver` that asks a chat server. Its episodes have no tokens."""

    def __init__(self, server: ChatConfig, config: EvalConfig) -> None:
        self.renderer: Renderer[Task] = ServerRenderer(config.data)
        self._client = ChatClient(server)
        self._params = config.rollout.params()
        self._warn = WarnOnce()

    def __call__(self, tasks: Sequence[Task], seeds: Seeds) -> list[list[Sample]]:
        work = [(task, seed) for task, own in zip(tasks, seeds, strict=True) for seed in own]
        samples = iter(map_in_threads(self._ask, work, self._client.config.max_concurrent))
        return [[next(samples) for _ in own] for own in seeds]

    def close(self) -> None:
        self._client.close()

    def _ask(self, work: tuple[Task, int]) -> Sample:
        (task, seed), params = work, self._params
        try:
            reply = self._client.complete(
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
            self._warn("failed", f"{task.row.place}: {error}. Such answers get no score.")
            failed = replace(answered(task, "", Trace((), ())), failures={"server": str(error)})
            return Sample(failed, None, None)
        is_cut_off = reply.finish_reason == "length"
        trace = Trace((), (), finish_reason="length" if is_cut_off else "stop_token")
        episode = answered(task, reply.text, trace)
        return Sample(episode, reply.prompt_tokens or None, reply.completion_tokens or None)
