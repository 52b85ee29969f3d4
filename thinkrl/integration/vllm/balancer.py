"""Choosing the engine that samples each group of completions."""

import threading
from array import array
from bisect import bisect_right, insort
from collections import Counter, OrderedDict
from collections.abc import Generator, Hashable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

from thinkrl.integration.vllm.completions import Prompt

EngineT = TypeVar("EngineT", bound=Hashable)

# A group is its number, or else the tokens of its first prompt.
_Key = int | bytes
# More than a step has under way.
_GROUPS_REMEMBERED = 2**14


class Balancer(Generic[EngineT]):
    """Keeps each group on one engine, whose prefix cache then serves all of it. Threads share it.

    A new group waits until an engine has room, and goes to the one with the least work. So an
    engine that is slower, or has drawn long completions, gets fewer groups.

    A prompt without a `group` joins an earlier one that it equals or continues. It must hold all of
    that prompt, as a common start may be no more than the system prompt.

    Args:
        engines: What there is to choose from.
        max_concurrent: The completions at which an engine is full.
    """

    def __init__(self, engines: Sequence[EngineT], max_concurrent: int) -> None:
        self.engines, self._max_concurrent = tuple(engines), max_concurrent
        self._by_last_use = list(engines)
        self._load: Counter[EngineT] = Counter()
        self._homes: OrderedDict[_Key, EngineT] = OrderedDict()
        self._sorted_prompts: list[bytes] = []
        self._changed = threading.Condition()
        # Held through a call, so that an earlier step's groups all start before a later one's.
        self._turn = threading.Lock()

    def place(
        self, prompts: Mapping[int, Prompt]
    ) -> Generator[tuple[EngineT, list[int]], None, None]:
        """Yield each group's engine and its prompts' numbers. `track` them before the next."""
        if len(self.engines) == 1:
            yield self.engines[0], list(prompts)
            return
        groups: dict[int | tuple[int, ...], list[int]] = {}
        for index, prompt in prompts.items():
            group = tuple(prompt.token_ids) if prompt.group is None else prompt.group
            groups.setdefault(group, []).append(index)
        new = []
        for group, indices in groups.items():
            key = array("q", group).tobytes() if isinstance(group, tuple) else group
            if (engine := self._home(key)) is None:
                new.append((key, indices))
            else:
                yield engine, indices
        if new:
            with self._turn:
                for key, indices in new:
                    yield self._settle(key), indices

    def track(self, engine: EngineT, reply: Future[Any]) -> None:
        """Count a completion towards an engine's load until it has ended."""

        def release(_: Future[Any]) -> None:
            with self._changed:
                self._load[engine] -= 1
                self._changed.notify()

        with self._changed:
            self._load[engine] += 1
        reply.add_done_callback(release)

    def forget_prompts(self) -> None:
        """Let a prompt that comes again go to any engine, as their prefix caches are empty."""
        with self._changed:
            while self._sorted_prompts:
                del self._homes[self._sorted_prompts.pop()]

    def _home(self, key: _Key) -> EngineT | None:
        with self._changed:
            if isinstance(key, bytes):
                place = bisect_right(self._sorted_prompts, key)
                if place and key.startswith(earlier := self._sorted_prompts[place - 1]):
                    key = earlier
            if key in self._homes:
                self._homes.move_to_end(key)
            return self._homes.get(key)

    def _settle(self, key: _Key) -> EngineT:
        with self._changed:
            # Another member of the group may have had its turn meanwhile.
            if (engine := self._home(key)) is not None:
                return engine
            self._changed.wait_for(lambda: self._load[self._idlest()] < self._max_concurrent)
            self._homes[key] = engine = self._idlest()
            self._by_last_use.remove(engine)
            self._by_last_use.append(engine)
            if isinstance(key, bytes):
                insort(self._sorted_prompts, key)
            if len(self._homes) > _GROUPS_REMEMBERED:
                oldest, _ = self._homes.popitem(last=False)
                if isinstance(oldest, bytes):
                    del self._sorted_prompts[bisect_right(self._sorted_prompts, oldest) - 1]
            return engine

    def _idlest(self) -> EngineT:
        return min(self._by_last_use, key=self._load.__getitem__)
