"""`thinkrl serve` without vLLM: the endpoint that agents train on, for trying a model or a run."""

import os
import queue
import secrets
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from typing import Any

from thinkrl.data.prompts import PromptRenderer
from thinkrl.integration.vllm.config import KEY_VARIABLE
from thinkrl.integration.vllm.server import is_loopback
from thinkrl.rollouts.agents.endpoint import Call, Endpoint
from thinkrl.rollouts.agents.protocol import ApiError
from thinkrl.rollouts.agents.turns import Turn, refuse
from thinkrl.rollouts.command_config import trained_model
from thinkrl.rollouts.config import RolloutConfig
from thinkrl.rollouts.generate import GenerationConfig
from thinkrl.rollouts.inference import open_runner
from thinkrl.sampling.queues import RequestQueue, open_queue
from thinkrl.sampling.sampler import SamplingParams
from thinkrl.utils.errors import InputError
from thinkrl.utils.logging import logger
from thinkrl.utils.seeding import derive_seed

_POLL_SECONDS = 0.2
# Dividing by less could overflow the logits, and is as good as greedy.
_LEAST_TEMPERATURE = 1e-5


def serve_locally(values: Mapping[str, Any], name: str, host: str, port: int) -> None:
    """Answer calls until a signal comes, with a config's system prompt and sampling settings."""
    if not (key := os.environ.get(KEY_VARIABLE)) and not is_loopback(host):
        raise InputError(
            f"--host {host} would let anyone who reaches this machine use the model. Set "
            f"{KEY_VARIABLE} to a secret, which clients then send as their API key."
        )
    config = GenerationConfig.from_mapping(values)
    params, own = config.rollout.params(), {"max_concurrent", "max_cache_gb"}
    # The client takes the place of any environment or agent, and brings its own tools.
    plain = RolloutConfig.parse(params.model_dump() | config.rollout.model_dump(include=own))
    config = config.model_copy(update={"rollout": plain, "model": trained_model(config.model)})
    with ExitStack() as cleanup:
        endpoint = cleanup.enter_context(closing(Endpoint(name, host, port, is_open=not key)))
        endpoint.issue_key(None, key)
        rollout, runner = open_runner(config.model, config, cleanup)
        rollout.renderer.runs_calls = True
        requests = cleanup.enter_context(open_queue(runner.sampler))
        logger.info(f"Serving {name} at {endpoint.url}. It is for chat: a trainer needs vLLM.")
        answer_calls(endpoint, rollout.renderer, requests, params)


def answer_calls(
    endpoint: Endpoint, renderer: PromptRenderer, requests: RequestQueue, params: SamplingParams
) -> None:
    """Answer calls for ever. Each may choose its own length, temperature, truncation and seed."""
    turns: list[Turn] = []
    while True:
        with suppress(queue.Empty):
            call = endpoint.events.get(timeout=0 if turns else _POLL_SECONDS)
            while True:
                turns += _submitted(call, renderer, requests, params) if call else []
                call = endpoint.events.get_nowait()
        requests.step()
        for turn in [turn for turn in turns if all(future.done() for future in turn.futures)]:
            turns.remove(turn)
            try:
                turn.answer()
            except InputError as error:
                refuse(turn.call, ApiError(str(error)))


def _submitted(
    call: Call, renderer: PromptRenderer, requests: RequestQueue, params: SamplingParams
) -> list[Turn]:
    asked = call.request
    try:
        turn = Turn(call, renderer)
    except ApiError as error:
        refuse(call, error)
        return []
    own = asked.model_dump(include={"temperature", "top_p", "top_k", "min_p"}, exclude_none=True)
    if own.get("temperature", 1) < _LEAST_TEMPERATURE:
        own["temperature"] = 0.0
    if limit := asked.max_completion_tokens or asked.max_tokens:
        own["max_new_tokens"] = limit
    seed = secrets.randbits(63) if asked.seed is None else asked.seed
    seeds = [derive_seed(seed, choice) for choice in range(asked.n)]
    turn.submit(requests, params.model_copy(update=own), seeds, None)
    return [turn]
