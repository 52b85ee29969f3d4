"""Reading every row as a run would, and counting what is wrong instead of stopping at it."""

import copy
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import islice
from typing import Any

from thinkrl.data.column_use import describe_columns
from thinkrl.data.config import DataSource
from thinkrl.data.readers.sources import Role, read_rows
from thinkrl.data.records import Example, Row, Task, Trace, answered
from thinkrl.data.rendering import DroppedRowError, Renderer
from thinkrl.data.splits import num_to_hold_out
from thinkrl.diagnostics.checking.result import Item, Status
from thinkrl.models.loading.source import ModelSource
from thinkrl.rewards.base import Failure, Reward
from thinkrl.rewards.reference_answers import ReferenceReward
from thinkrl.rewards.weighted import WeightedRewards
from thinkrl.training.building import example_renderer, run_rollouts
from thinkrl.training.schema import Config
from thinkrl.utils.errors import InputError
from thinkrl.utils.seeding import derive_seed

_NUM_SHOWN = 3
_MEANINGS = {
    "bad rows": "cannot be used",
    "overlong": "too long",
    "dropped": "left out",
    "no gold": "without a readable reference answer, so their completions get no score",
    "no reward": "that no reward applies to, so they are sampled and never trained on",
    "unknown token": "with text that the tokenizer lacks, which the model never sees",
    "duplicates": "the same as an earlier row, and so trained on more often",
    "shared": "held out but also trained on, which inflates the held-out metrics",
}


class DataAudit:
    """The rows of a run, counted by what is wrong with them.

    Attributes:
        num_rows: The usable rows of `train`, and those of any separate `eval`.
        longest: The most tokens in a prompt, or in a sequence of an offline row.
        without_reference: The places of the rows whose reference answer cannot be read.
    """

    def __init__(self, config: Config, model: ModelSource) -> None:
        self.num_rows: Counter[Role] = Counter()
        self.longest = self._num_split_off = 0
        self.without_reference: set[str] = set()
        self._config = config
        self._counts: Counter[str] = Counter()
        self._first: dict[str, list[str]] = defaultdict(list)
        self._trained_on: set[int] = set()
        self._contents: set[int] = set()
        tokenizer = model.tokenizer
        # Some tokenizers name an ordinary special token as the unknown one.
        has_own = tokenizer.unk_token_id not in (tokenizer.bos_token_id, tokenizer.eos_token_id)
        self._unknown_token = tokenizer.unk_token_id if has_own else None
        with ExitStack() as cleanup:
            if config.is_online:
                self._read_prompts(model, cleanup)
            else:
                self._read(example_renderer(config, model), lambda example: None)

    @property
    def num_held_out(self) -> int:
        """The rows of one evaluation."""
        return self._num_split_off + self.num_rows["eval"]

    @property
    def stops_the_run(self) -> bool:
        """Whether a run would refuse the data."""
        return any(self._status(kind) == "fault" for kind in self._counts if kind != "shared")

    def items(self) -> Iterator[Item]:
        """Yield a summary, and each kind of trouble with its count and its first places."""
        part = " in the part of the stream that the run reaches" * self._config.data.streaming
        held_out = f"and {self.num_held_out:,}"
        if self._is_split:
            held_out = f"of which {self.num_held_out:,} are held out"
        text = (
            f"{self.num_rows['train']:,} usable rows in data.train{part}, {held_out} to evaluate "
            f"on. The longest has {self.longest:,} tokens."
        )
        if not self._counts:
            text += "\nNone is bad, overlong, a duplicate or shared with the held-out rows."
        yield Item("data", "ok" if self.num_rows["train"] else "fault", text)
        if self.num_rows["train"]:
            yield Item("columns", "ok", self._columns)
        for kind, meaning in _MEANINGS.items():
            if count := self._counts[kind]:
                if kind == "overlong" and self._config.data.overlong != "error":
                    meaning += f", under data.overlong={self._config.data.overlong}"
                more = [f"and {count - _NUM_SHOWN:,} more"] * (count > _NUM_SHOWN)
                lines = [f"{count:,} row{'s' * (count > 1)} {meaning}:", *self._first[kind], *more]
                yield Item(kind, self._status(kind), "\n".join(lines))

    @property
    def _is_split(self) -> bool:
        """Whether the held-out rows are taken from those of `data.train`."""
        data = self._config.data
        return all(map(data.is_split, data.train_sources))

    def _status(self, kind: str) -> Status:
        # An environment may make another problem of the same prompt, from the other columns.
        is_prompt_all = not self._config.rollout.turn_taker
        is_fault = {
            "bad rows": True,
            "overlong": self._config.data.overlong == "error",
            "shared": is_prompt_all and 2 * self._counts[kind] > self.num_rows["eval"],
        }
        return "fault" if is_fault.get(kind) else "warning"

    def _note(self, kind: str, text: object) -> None:
        self._counts[kind] += 1
        if len(self._first[kind]) < _NUM_SHOWN:
            self._first[kind].append(str(text))

    def _read_prompts(self, model: ModelSource, cleanup: ExitStack) -> None:
        config = self._config
        rewards = WeightedRewards(config.rewards, num_steps=config.train.steps)
        cleanup.callback(rewards.close)
        rollouts, check_for_rollouts, train_check = run_rollouts(config, model, cleanup)

        def check(task: Task) -> None:
            rewards.check(task)
            check_for_rollouts(task)
            applying = [reward for reward, _ in rewards.applying_to(task).values()]
            if not applying and config.has_rewards:
                named = {k: task.row.columns.get(k) for entry in config.rewards for k in entry.only}
                self._note("no reward", f"{task.row.place}: it has {named}.")
            if failure := _reference_failure(applying, task):
                self._note("no gold", f"{task.row.place}: {failure.reason}.")
                self.without_reference.add(task.row.place)

        self._read(rollouts.evaluate.renderer, check, train_check)

    def _read(
        self,
        renderer: Renderer[Any],
        check: Callable[[Any], None],
        train_check: Callable[[Any], None] = lambda item: None,
    ) -> None:
        data = self._config.data
        self._columns = describe_columns(data, renderer)

        def check_both(item: Any) -> None:
            check(item)
            train_check(item)

        for source in data.train_sources:
            rows = islice(
                self._rows(source, "train"), self._stream_length() if data.streaming else None
            )
            before = self.num_rows["train"]
            for row, item in self._usable(rows, renderer, check_both):
                identity = derive_seed(renderer.identity(row))
                self._trained_on.add(identity)
                content = hash((identity, *_sequences(item)))
                if content in self._contents:
                    self._note("duplicates", row.place)
                self._contents.add(content)
                self.num_rows["train"] += 1
            if data.is_split(source):
                self._num_split_off += num_to_hold_out(data, self.num_rows["train"] - before)
        for source in data.eval_sources:
            usable = self._usable(self._rows(source, "eval"), renderer, check)
            for row, _ in islice(usable, data.eval_rows):
                if derive_seed(renderer.identity(row)) in self._trained_on:
                    self._note("shared", row.place)
                self.num_rows["eval"] += 1

    def _rows(self, source: DataSource, role: Role) -> Iterator[Row]:
        note = partial(self._note, "bad rows")
        return read_rows(source, role, streaming=self._config.data.streaming, on_broken=note)

    def _stream_length(self) -> int:
        """A stream may be endless. Dynamic sampling can take more than this."""
        config = self._config
        per_step = config.rollout.prompts_per_step if config.is_online else config.train.batch_size
        return config.train.steps * per_step + config.data.shuffle_buffer + config.data.eval_rows

    def _usable(
        self, rows: Iterable[Row], renderer: Renderer[Any], check: Callable[[Any], None]
    ) -> Iterator[tuple[Row, Task | Example]]:
        strict, lenient = _with_overlong(renderer, "error"), _with_overlong(renderer, "drop")
        for row in rows:
            item = _attempt(strict, row)
            if isinstance(item, InputError) and not isinstance(item, DroppedRowError):
                # A row is overlong if that setting alone decides between an error and a drop.
                dropped = _attempt(lenient, row)
                if isinstance(dropped, DroppedRowError):
                    self._note("overlong", item if renderer.config.overlong == "error" else dropped)
                    if renderer.config.overlong != "truncate":
                        continue
                    item = _attempt(renderer, row)
            problem = item if isinstance(item, InputError) else _attempt(check, item)
            if problem is not None:
                kind = "dropped" if isinstance(problem, DroppedRowError) else "bad rows"
                self._note(kind, problem)
                continue
            sequences = _sequences(item)
            self.longest = max(self.longest, *map(len, sequences))
            if any(self._unknown_token in sequence for sequence in sequences):
                self._note("unknown token", row.place)
            yield row, item


def _attempt(work: Callable[[Any], Any], argument: Any) -> Any:
    """Return the result, or the `InputError`."""
    try:
        return work(argument)
    except InputError as error:
        return error


def _with_overlong(renderer: Renderer[Any], overlong: str) -> Renderer[Any]:
    other = copy.copy(renderer)
    other.chat = renderer.chat
    other.config = renderer.config.model_copy(update={"overlong": overlong})
    return other


def _sequences(item: Task | Example) -> list[tuple[int, ...]]:
    return [item.prompt_ids] if isinstance(item, Task) else [t.token_ids for t in item.traces]


def _reference_failure(rewards: Iterable[Reward], task: Task) -> Failure | None:
    """An empty completion is free to grade, and fails only for an unreadable reference answer."""
    graders = [reward for reward in rewards if isinstance(reward, ReferenceReward)]
    empty = answered(task, "", Trace((), (), finish_reason="stop_token"))
    scores = (score for reward in graders for score in reward.score([empty]))
    return next((score for score in scores if isinstance(score, Failure)), None)
