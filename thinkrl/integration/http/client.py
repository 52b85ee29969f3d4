"""Posting JSON to a remote model: a bound on concurrency, deadlines, and retries."""

import json
import math
import random
import ssl
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

import httpx

from thinkrl.integration.http.config import HttpConfig
from thinkrl.utils.errors import ThinkRLError, first_line
from thinkrl.utils.secrets import SHORTEST_SECRET, remember_keys, without_key, without_keys

T = TypeVar("T")
R = TypeVar("R")

_FIRST_WAIT_SECONDS = 1.0
_LONGEST_WAIT_SECONDS = 30.0
_LONGEST_RETRY_AFTER_SECONDS = 300.0
_MOST_UNANSWERED = 8
# The statuses that concern every request, not just the one that met them.
_FIXES = {
    401: "Check the key, and that api_key_env names its variable",
    402: "Add credit or raise the budget",
    404: "Check the model, and the url, which for a chat server usually ends in /v1",
    405: "Check the url",
    429: "Lower max_concurrent, or raise retries",
    503: "Wait until the server is ready, or raise retries",
}
# Not the global generator, which a run seeds for its rewards.
_JITTER = random.SystemRandom()


class HttpError(ThinkRLError):
    """A request that gave no usable reply. The message is the reason, and holds no key.

    Args:
        reason: What happened, and what to do about it.
        status: The HTTP status, or the code of an error inside a 200. None if there was neither.
        is_general: Internal. Whether any other request would fail too, as with a wrong key.
    """

    def __init__(self, reason: str, status: int | None = None, *, is_general: bool = False) -> None:
        super().__init__(reason)
        self.status = status
        self.is_general = is_general


class _PassingError(HttpError):
    """Another try may succeed."""

    retry_after: float | None = None


class HttpClient:
    """Sends requests to one server, from any thread.

    Args:
        config: The server and the limits.
    """

    def __init__(self, config: HttpConfig) -> None:
        self._config = config
        self._key = config.read_key()
        remember_keys(self._key or "")
        headers = {"Content-Type": "application/json"}
        self._http = httpx.Client(
            headers={**headers, "Authorization": f"Bearer {self._key}"} if self._key else headers,
            # A kept connection may be closed by the server just as it is used again.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            timeout=config.timeout,
            verify=ssl.create_default_context(),
            follow_redirects=False,
            # A proxy in the environment could read the key of a request that is not encrypted.
            trust_env=config.url.startswith("https:"),
        )
        self._slots = threading.Semaphore(config.max_concurrent)
        self._closed = threading.Event()
        self._num_unanswered = 0

    def post(self, url: str, body: Mapping[str, Any]) -> dict[str, Any]:
        """Return the JSON object with which `url`, an address on this server, answers `body`."""
        content = json.dumps(body, default=str).encode()
        # The slot is kept while waiting, so that a server that asks for less gets less.
        with self._slots:
            tries = 0
            while not self._closed.is_set():
                tries += 1
                try:
                    return self._post_once(url, content)
                except _PassingError as error:
                    asked = error.retry_after or 0
                    if tries > self._config.retries or asked > _LONGEST_RETRY_AFTER_SECONDS:
                        # A server that hangs would otherwise cost every request all its deadlines.
                        self._num_unanswered += error.status is None
                        error.is_general |= self._num_unanswered >= _MOST_UNANSWERED
                        raise
                    wait = min(_FIRST_WAIT_SECONDS * 2 ** (tries - 1), _LONGEST_WAIT_SECONDS)
                    self._closed.wait(max(asked, wait * _JITTER.uniform(0.5, 1)))
        raise HttpError(f"the connection to {url} has been closed", is_general=True)

    def close(self) -> None:
        """Send nothing more. Requests in flight, which are paid for, are left to finish."""
        self._closed.set()
        for _ in range(self._config.max_concurrent):
            self._slots.acquire()
        self._slots.release(self._config.max_concurrent)
        self._http.close()

    def _post_once(self, url: str, content: bytes) -> dict[str, Any]:
        response, text = self._exchange(url, content)
        try:
            reply = json.loads(text)
            if len(self._key or "") >= SHORTEST_SECRET:
                reply = self._without_key(reply)
        except (ValueError, RecursionError):
            reply = None
        fault = _find_fault(reply)
        if fault or not response.is_success:
            raise self._refusal(url, response, fault or text)
        if not isinstance(reply, dict):
            raise _PassingError(f"{url} did not answer with a JSON object. Check the url")
        self._num_unanswered = 0
        return reply

    def _exchange(self, url: str, content: bytes) -> tuple[httpx.Response, str]:
        limit = self._config.timeout
        deadline, parts = time.monotonic() + limit, []
        try:
            with self._http.stream("POST", url, content=content) as response:
                # httpx times each read alone, and some servers send spaces while they work.
                for part in response.iter_text():
                    if time.monotonic() > deadline:
                        raise httpx.ReadTimeout("past the deadline")
                    parts.append(part)
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
            reason = f"could not reach {url} ({first_line(error)}). Start it, or correct the url"
            raise _PassingError(reason, is_general=True) from None
        except httpx.TimeoutException:
            raise _PassingError(f"{url} took more than {limit:g} s. Raise timeout") from None
        except httpx.RequestError as error:
            reason = self._without_key(first_line(error))
            raise _PassingError(f"{url} broke off its reply ({reason})") from None
        return response, "".join(parts)

    def _refusal(self, url: str, response: httpx.Response, fault: Any) -> HttpError:
        details = fault if isinstance(fault, dict) else {}
        status = response.status_code
        if response.is_success:
            code = str(details.get("code"))
            status = int(code) if code.isdecimal() else 502
        said = without_keys(self._without_key(str(details.get("message", fault))))
        said = " ".join(said.split())
        reason = f"{url} answered {status}: {said[:300].rstrip('. ') or 'no reason given'}"
        retry_after = _seconds_in(response.headers.get("Retry-After"))
        if details.get("type") in ("budget_exceeded", "insufficient_quota"):
            return HttpError(f"{reason}. {_FIXES[402]}", status, is_general=True)
        if 300 <= status < 400:
            return HttpError(
                f"{reason}. Redirects are not followed: correct the url", status, is_general=True
            )
        if status in _FIXES:
            reason = f"{reason}. {_FIXES[status]}"
        is_busy = status in (408, 429) or (status == 402 and retry_after is not None)
        if not is_busy and (status < 500 or status == 501):
            return HttpError(reason, status, is_general=status in _FIXES)
        if retry_after:
            reason = f"{reason}. It asks for a wait of {retry_after:.0f} s"
        error = _PassingError(reason, status, is_general=status in _FIXES)
        error.retry_after = retry_after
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


def _find_fault(reply: Any) -> Any:
    """OpenRouter has sent its 200 by the time that a model fails, so the fault is in the body."""
    match reply:
        case {"error": fault} if fault:
            return fault
        case {"choices": [{"error": fault}, *_]} if fault:
            return fault
        case {"choices": [{"finish_reason": "error"}, *_]}:
            return "the model failed while it was writing"
        case {"choices": None | []}:
            return "the reply has no choices"
    return None


def _seconds_in(retry_after: str | None) -> float | None:
    if retry_after is None:
        return None
    try:
        seconds = float(retry_after)
    except ValueError:
        try:
            seconds = parsedate_to_datetime(retry_after).timestamp() - time.time()
        except ValueError:
            return None
    return max(seconds, 0) if math.isfinite(seconds) else None
