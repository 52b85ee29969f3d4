"""A client for a vLLM server: token ids in and out, and new weights."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, Literal, Self, TypeVar

from tenacity import wait_exponential
from torch import Tensor

from thinkrl.integration.vllm.adapters import ADAPTER_NAME
from thinkrl.integration.vllm.config import VLLMConfig
from thinkrl.integration.vllm.connection import Connection, ServerError
from thinkrl.integration.vllm.info import ServerInfo
from thinkrl.integration.vllm.process import ServerProcess
from thinkrl.integration.vllm.updates import Updater, Weights, WeightsLostError
from thinkrl.peft.lora_factors import Factors
from thinkrl.utils.errors import InputError
from thinkrl.utils.logging import logger

__all__ = [
    "Completion",
    "Prompt",
    "ServerError",
    "ServerInfo",
    "VLLMClient",
    "VLLMConfig",
    "WeightsLostError",
]

Result = TypeVar("Result")


@dataclass(frozen=True)
class Prompt:
    """One sequence to continue. The defaults stored with the model are never used.

    Attributes:
        token_ids: The tokens so far.
        max_new_tokens: The most tokens in the completion.
        temperature: 0 is greedy. Otherwise from 0.01 to 2, which is what vLLM offers.
        top_p: Draw from the fewest tokens whose probabilities reach this sum.
        top_k: Draw from this many of the likeliest tokens. 0 is off.
        repetition_penalty: Above 1, discourages tokens that have occurred.
        stop_tokens: The ids that end the completion. By default, the model's EOS.
        stop: Up to four strings that end it.
        seed: Makes the draw repeatable.
    """

    token_ids: Sequence[int]
    _: KW_ONLY
    max_new_tokens: int = 256
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    repetition_penalty: float = 1.0
    stop_tokens: Sequence[int] | None = None
    stop: Sequence[str] = ()
    seed: int | None = None


@dataclass(frozen=True)
class Completion:
    """One completion.

    Attributes:
        token_ids: The new tokens, with the one that stopped it.
        logprobs: Theirs, in the distribution that they were drawn from: after temperature, top-k,
            top-p and the penalty.
        finish_reason: Why it ended.
        policy_version: The oldest weights that may have written it. None if this client has sent
            none.
    """

    token_ids: tuple[int, ...]
    logprobs: tuple[float, ...]
    finish_reason: Literal["stop", "length"]
    policy_version: int | None


class VLLMClient:
    """Talks to a server that `thinkrl serve` started. Threads may share it.

    Args:
        config: The server and the deadlines. The key is read from VLLM_API_KEY.
        max_concurrent: The most completions that are asked for at a time.
        process: Internal. The server, if ThinkRL has started it.
    """

    def __init__(
        self,
        config: VLLMConfig | None = None,
        *,
        max_concurrent: int = 256,
        process: ServerProcess | None = None,
    ) -> None:
        self.config = config or VLLMConfig()
        self._connection = Connection(self.config, max_concurrent, process)
        self._updater = Updater(self._connection, process.scratch if process else None)
        self._sleeping_tags: list[str] = []
        self._info: ServerInfo | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def info(self) -> ServerInfo:
        """Wait for the server to be up, and return how it was started."""
        self._info = self._with_retries(lambda: ServerInfo.read(self._connection))
        return self._info

    def generate(self, prompts: Sequence[Prompt], *, urgent: bool = False) -> list[Completion]:
        """Return a completion of each prompt, in order. It may overlap with `update_weights`.

        Args:
            prompts: What to continue, and how.
            urgent: Internal. Do not wait behind other threads' prompts for a place.

        Raises:
            WeightsLostError: The server does not hold the weights that this client sent last.
        """
        if not prompts:
            return []
        for prompt in prompts:
            _check(prompt)
        info = self._info or self.info()
        info.check_length(max(len(p.token_ids) + p.max_new_tokens for p in prompts), self.config)
        completions: dict[int, Completion] = {}
        self._with_retries(lambda: self._fill(completions, prompts, urgent))
        return [completions[index] for index in range(len(prompts))]

    def update_weights(self, tensors: Iterable[tuple[str, Tensor]], version: int = 0) -> None:
        """Replace the server's weights. Completions in flight wait, and go on with the new ones.

        Args:
            tensors: Every tensor of the model under its checkpoint name. A server on a CPU needs a
                tied head too. It is read once, a bucket at a time.
            version: Later completions carry it.

        Raises:
            ServerError: The update failed. Nothing is sampled until another one succeeds.
        """
        self._updater.update(tensors, None, version, self.info(), is_asleep=self.is_asleep)

    def update_adapter(
        self, adapter: Factors, base: Iterable[tuple[str, Tensor]] | None, version: int
    ) -> None:
        """Like `update_weights`, for a LoRA adapter. Its `base` is needed unless `holds_base`.

        :meta private:
        """
        self._updater.update(base, adapter, version, self.info(), is_asleep=self.is_asleep)

    def holds_base(self) -> bool:
        """Return whether the server has the weights that lie under this client's adapters.

        :meta private:
        """
        return self._updater.holds_base()

    def take_weights_as_base(self) -> None:
        """Count the weights that the server has now as those.

        :meta private:
        """
        self._updater.take_weights_as_base()

    @property
    def is_asleep(self) -> bool:
        """Whether the server needs `wake_up` before it samples.

        :meta private:
        """
        return bool(self._sleeping_tags)

    def sleep(self) -> None:
        """Have the server drop its KV cache, and move its weights to the host.

        :meta private:
        """
        # Level 2 would drop the weights too, and each further rollout of a step would resend them.
        self._with_retries(lambda: self._connection.call("POST /sleep?level=1", "falling asleep"))
        self._sleeping_tags = ["weights", "kv_cache"]

    def wake_up(self, *, with_cache: bool) -> None:
        """Have the server take its memory back. Without the cache, it can only be sent weights.

        :meta private:
        """
        # vLLM ignores a whole request if one of its tags is awake.
        for tag in [tag for tag in self._sleeping_tags if with_cache or tag == "weights"]:
            route = f"POST /wake_up?tags={tag}"
            self._with_retries(partial(self._connection.call, route, "waking up"))
            self._sleeping_tags.remove(tag)

    def close(self) -> None:
        """Leave the server. Calls that are waiting on other threads end with an error."""
        self._updater.close()
        self._connection.close()

    def _with_retries(self, work: Callable[[], Result]) -> Result:
        def attempt() -> Result:
            self._connection.wait_until_up()
            return work()

        def warn(state: Any) -> None:
            logger.warning(f"{state.outcome.exception()} Trying again.")

        retries, wait = self.config.retries, wait_exponential(0.1, max=10, exp_base=4)
        return self._connection.retry(attempt, ServerError, retries, wait=wait, before_sleep=warn)

    def _fill(
        self, completions: dict[int, Completion], prompts: Sequence[Prompt], urgent: bool
    ) -> None:
        """Ask once for each missing completion, and add those that whole, known weights wrote."""
        connection, weights = self._connection, self._updater.current()
        # One request each, because the prompts of a request would share its seed.
        replies = {
            index: connection.submit(
                "POST /v1/completions",
                "sampling",
                _body(prompt, weights),
                timeout=self.config.sample_timeout,
                queued=not urgent,
            )
            for index, prompt in enumerate(prompts)
            if index not in completions
        }
        failure = ServerError(f"{connection.name} aborted a completion while sampling.")
        try:
            connection.wait(replies.values(), "sampling")
        except ServerError as error:
            failure = error
        except InputError:
            # A server that has just restarted refuses the adapter's name.
            if self._updater.current().era == weights.era:
                raise
        # A restart can fall between two requests, and a restarted server answers without a fault.
        if self._updater.current().era != weights.era:
            raise ServerError(f"{connection.name} lost its weights for a time while sampling.")
        for index, reply in replies.items():
            if reply.cancelled() or reply.exception():
                continue
            (choice,) = reply.result()["choices"]
            tokens, reason = tuple(choice["token_ids"] or ()), choice["finish_reason"]
            is_full = len(tokens) == prompts[index].max_new_tokens
            if reason == "stop" or (reason == "length" and is_full):
                logprobs = tuple(choice["logprobs"]["token_logprobs"])
                completions[index] = Completion(tokens, logprobs, reason, weights.version)
        if len(completions) < len(prompts):
            raise failure


def _check(prompt: Prompt) -> None:
    if not prompt.token_ids:
        raise InputError("A prompt needs at least one token.")
    # vLLM would raise a lower one to 0.01, and report log-probs at that.
    if prompt.temperature != 0 and not 0.01 <= prompt.temperature <= 2:
        raise InputError(
            f"vLLM cannot sample at temperature {prompt.temperature}. Use 0, or from 0.01 to 2."
        )


def _body(prompt: Prompt, weights: Weights) -> dict[str, Any]:
    return {
        **({"model": ADAPTER_NAME} if weights.has_adapter else {}),
        "prompt": list(prompt.token_ids),
        "max_tokens": prompt.max_new_tokens,
        "temperature": prompt.temperature,
        "top_p": prompt.top_p,
        "top_k": prompt.top_k,
        "min_p": 0.0,
        "repetition_penalty": prompt.repetition_penalty,
        "seed": prompt.seed,
        "stop_token_ids": list(prompt.stop_tokens or ()),
        "ignore_eos": prompt.stop_tokens is not None,
        "stop": list(prompt.stop),
        "skip_special_tokens": False,
        "spaces_between_special_tokens": False,
        "logprobs": 0,
        **dict.fromkeys(("return_token_ids", "return_tokens_as_token_ids"), True),
        "cache_salt": weights.label,
    }
