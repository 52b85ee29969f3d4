"""One vLLM server as a client sees it: its weights, and the engines that sample."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple, TypeVar

from tenacity import wait_exponential

from thinkrl.integration.vllm.completions import Completion, Prompt, read_completion, request_body
from thinkrl.integration.vllm.config import VLLMConfig
from thinkrl.integration.vllm.connection import Connection, ServerError
from thinkrl.integration.vllm.info import ServerInfo
from thinkrl.integration.vllm.process import ServerProcess
from thinkrl.integration.vllm.updates import Updater, Weights
from thinkrl.utils.logging import logger

Result = TypeVar("Result")


class RemoteServer:
    """A server, with one engine for each of its data-parallel ranks.

    Args:
        config: That server alone, and the deadlines.
        max_concurrent: The most completions that an engine is asked for at a time.
        process: The server, if ThinkRL has started it.

    Attributes:
        info: How it was started. It is there after `describe`.
    """

    info: ServerInfo

    def __init__(
        self, config: VLLMConfig, max_concurrent: int, process: ServerProcess | None
    ) -> None:
        self.config = config
        self._connect = partial(Connection, config, max_concurrent, process)
        self.connection = self._connect()
        self.updater = Updater(self.connection, process.scratch if process else None)
        # One each, as httpx goes through all the sockets of its pool for every request.
        self._by_rank: list[Connection] = []

    def describe(self) -> list["Engine"]:
        """Wait for the server to be up, read its `info`, and return its engines."""
        self.info = self.with_retries(lambda: ServerInfo.read(self.connection))
        if (count := self.info.num_engines) == 1:
            return [Engine(self, self.connection)]
        self._by_rank += [self._connect(engine=rank) for rank in range(len(self._by_rank), count)]
        return [Engine(self, connection) for connection in self._by_rank[:count]]

    def with_retries(self, work: Callable[[], Result]) -> Result:
        """Return `work()` once the server is up, and try again if the server fails."""

        def attempt() -> Result:
            self.connection.wait_until_up()
            return work()

        return retrying(self.connection, attempt)

    def close(self) -> None:
        """Leave the server, and cancel all requests."""
        self.updater.close()
        for connection in (self.connection, *self._by_rank):
            connection.close()


class Engine(NamedTuple):
    """A copy of the model with its own batch and prefix cache, and the way to it."""

    server: RemoteServer
    connection: Connection

    def ask(self, prompt: Prompt, weights: Weights, *, urgent: bool) -> Future[Completion | None]:
        """Start a completion. It is None if the server aborts it."""
        return self.connection.submit(
            "POST /v1/completions",
            "sampling",
            request_body(prompt, weights),
            timeout=self.server.config.sample_timeout,
            queued=not urgent,
            read=partial(read_completion, prompt, weights),
        )


def retrying(connection: Connection, work: Callable[[], Result]) -> Result:
    """Return `work()`, which is repeated after a `ServerError` unless `connection` is closed."""

    def warn(state: Any) -> None:
        logger.warning(f"{state.outcome.exception()} Trying again.")

    retries, wait = connection.config.retries, wait_exponential(0.1, max=10, exp_base=4)
    return connection.retry(work, ServerError, retries, wait=wait, before_sleep=warn)
