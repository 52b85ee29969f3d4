"""Posting JSON to a chat server or a remote scorer, and telling which faults are transient."""

import json
import math
import random
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

import httpx
import tenacity

from thinkrl.integration.http.config import HttpConfig
from thinkrl.integration.http.session import HttpError, Session
from thinkrl.utils.secrets import SHORTEST_SECRET, without_key

T = TypeVar("T")
R = TypeVar("R")

_BACKOFF = tenacity.wait_exponential(max=30)
_LONGEST_RETRY_AFTER_SECONDS = 300.0
_MOST_UNANSWERED = 8
# The statuses that concern every request, not just the one that met them.
_FIXES = {
    **dict.fromkeys(range(300, 400), "Redirects are not followed: correct the url"),
    401: "Check the key, and that api_key_env names its variable",
    402: "Add credit or raise the budget",
    404: "Check the model, and the url, which for a chat server usually ends in /v1",
    405: "Check the url",
    429: "Lower max_concurrent, or raise retries",
    503: "Wait until the server is ready, or raise retries",
}
# Not the global generator, which a run seeds for its rewards.
_JITTER = random.SystemRandom()


class _TransientError(HttpError):
    retry_after = 0.0


class HttpClient(Session):
    """A session with a server that takes and returns JSON objects."""

    def __init__(self, config: HttpConfig) -> None:
        # A proxy could read the key of a request that is not encrypted.
        use_proxy = config.url.startswith("https:")
        super().__init__(config.url, config.read_key() or "", config.timeout, use_proxy=use_proxy)
        self.config = config
        self._slots = threading.Semaphore(config.max_concurrent)
        self._num_unanswered = 0

    def post(self, url: str, body: Mapping[str, Any]) -> dict[str, Any]:
        """Return the reply of `url`, an address on this server, to `body`."""
        # The slot is kept while waiting, so that a server that asks for less gets less.
        with self._slots:
            try:
                return self.retry(
                    lambda: self._post(url, body), _TransientError, self.config.retries, wait=_wait
                )
            except _TransientError as error:
                # A server that hangs would otherwise cost every request all its deadlines.
                self._num_unanswered += error.status is None
                error.is_general |= self._num_unanswered >= _MOST_UNANSWERED
                raise

    def close(self) -> None:
        """Send nothing more. Requests in flight, which are paid for, are left to finish."""
        self._closed.set()
        for _ in range(self.config.max_concurrent):
            self._slots.acquire()
        self._slots.release(self.config.max_concurrent)
        super().close()

    def _post(self, url: str, body: Mapping[str, Any]) -> dict[str, Any]:
        response = self._exchange(url, body)
        try:
            reply = json.loads(response.text)
            if len(self._key) >= SHORTEST_SECRET:
                reply = self._without_key(reply)
        except (ValueError, RecursionError):
            reply = None
        fault = _find_fault(reply)
        if fault or not response.is_success:
            raise self._refusal(url, response, fault or response.text)
        if not isinstance(reply, dict):
            raise _TransientError(f"{url} did not answer with a JSON object. Check the url")
        self._num_unanswered = 0
        return reply

    def _exchange(self, url: str, body: Mapping[str, Any]) -> httpx.Response:
        limit = self.config.timeout
        request = self._start(lambda: self._send("POST", url, body, limit))
        try:
            return request.result()
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
            cause = self._quote_cause(error)
            reason = f"could not reach {url} ({cause}). Start it, or correct the url"
            raise _TransientError(reason, is_general=True) from None
        except TimeoutError:
            raise _TransientError(f"{url} took more than {limit:g} s. Raise timeout") from None
        except httpx.RequestError as error:
            reason = f"{url} broke off its reply ({self._quote_cause(error)})"
            raise _TransientError(reason) from None
        finally:
            request.cancel()  # The wait may have been interrupted.

    def _refusal(self, url: str, response: httpx.Response, fault: Any) -> HttpError:
        details = fault if isinstance(fault, dict) else {}
        status = response.status_code
        if response.is_success:
            code = str(details.get("code"))
            status = int(code) if code.isdecimal() else 502
        reason = f"{url} answered {status}: {self._quote(details.get('message', fault))}"
        if details.get("type") in ("budget_exceeded", "insufficient_quota"):
            return HttpError(f"{reason}. {_FIXES[402]}", status, is_general=True)
        if status in _FIXES:
            reason = f"{reason}. {_FIXES[status]}"
        retry_after = _seconds_in(response.headers.get("Retry-After", ""))
        is_busy = status in (408, 429) or (status == 402 and retry_after is not None)
        if not is_busy and (status < 500 or status == 501):
            return HttpError(reason, status, is_general=status in _FIXES)
        if retry_after:
            reason = f"{reason}. It asks for a wait of {retry_after:.0f} s"
            if retry_after > _LONGEST_RETRY_AFTER_SECONDS:
                return HttpError(reason, status, is_general=status in _FIXES)
        error = _TransientError(reason, status, is_general=status in _FIXES)
        error.retry_after = retry_after or 0.0
        return error

    def _without_key(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._without_key(k): self._without_key(v) for k, v in value.items()}
        if isinstance(value, list):
            return [self._without_key(item) for item in value]
        return without_key(value, self._key) if isinstance(value, str) else value


def map_in_threads(call: Callable[[T], R], inputs: Sequence[T], num_threads: int) -> list[R]:
    """Return `call` of each input, in order. After an exception, no further call is started."""
    pool = ThreadPoolExecutor(num_threads)
    try:
        return list(pool.map(call, inputs))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _wait(state: Any) -> float:
    asked: float = state.outcome.exception().retry_after
    return max(asked, _BACKOFF(state) * _JITTER.uniform(0.5, 1))


def _find_fault(reply: Any) -> Any:
    """OpenRouter has sent its 200 by the time that a model fails, so the fault is in the body."""
    match reply:
        case {"error": fault} if fault:
            return fault
        case {"choices": [{"error": fault}, *_]} if fault:
            return fault
        case {"choices": [{"finish_reason": "error"}, *_]}:
            return "the model failed while it was generating"
        case {"choices": None | []}:
            return "the reply has no choices"
    return None


def _seconds_in(retry_after: str) -> float | None:
    try:
        seconds = float(retry_after)
    except ValueError:
        try:
            seconds = parsedate_to_datetime(retry_after).timestamp() - time.time()
        except ValueError:
            return None
    return max(seconds, 0) if math.isfinite(seconds) else None
