"""The tensors that an algorithm trains on."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from thinkrl.data.collation import collate
from thinkrl.data.deferred import Column, Unpadded, current, map_columns, read
from thinkrl.data.images import Image
from thinkrl.data.records import Episode, Example, Trace
from thinkrl.utils.errors import InputError

_IGNORED_LABEL = -100


class TeacherPrompt(NamedTuple):
    """The tokens that a teacher sees in place of a row's first `num_replaced`."""

    token_ids: tuple[int, ...] = ()
    num_replaced: int = 0


class Batch(Mapping[str, Tensor]):
    """An immutable mapping of right-padded `[B, T, ...]` columns and `[B]` columns.

    Position t of every column describes token t. `input_ids`, `attention_mask` and `loss_mask`
    are always there. Sampled batches add `sampler_logprobs` `[B, T]`, and `rewards` (NaN for no
    score), `group_ids`, `episode_ids`, `truncated`, `temperature` and `max_new_tokens`, each `[B]`.
    So are each reward's `rewards/NAME` and `weights/NAME`, any `min_p`, `top_k` and `top_p`, and
    `has_teacher` under a teacher's hint. An episode has several rows if its turns do not extend
    each other. Traces that are divided into steps add `step_ids`, `step_ends` and any
    `step_rewards`, each `[B, T]`. Denoised traces add `commit_steps` `[B, T]`. Traces that hold
    their sampler's experts add `routed_experts` `[B, T, layers, k]`, or -1 where there are none.

    A collated column is padded when it is first read, so one that only `loss` reads is never padded
    for more than a micro-batch.

    Args:
        columns: The tensors, taken as they are. `from_mapping` checks them first.
        images: Each row's images, if any row has some.
        prepared: Internal. Whether an algorithm has added its own columns already.

    Attributes:
        teacher_prompts: Internal. One for each row, if a teacher sees other prompts.
    """

    teacher_prompts: tuple[TeacherPrompt, ...] = ()

    def __init__(
        self,
        columns: Mapping[str, Column],
        *,
        images: Sequence[Sequence[Image]] = (),
        prepared: bool = False,
    ) -> None:
        self._columns = dict(columns)
        self._images = tuple(map(tuple, images)) if any(images) else ()
        self.prepared = prepared

    def __getitem__(self, name: str) -> Tensor:
        return read(self._columns[name])

    def __contains__(self, name: object) -> bool:
        return name in self._columns

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    def __getstate__(self) -> dict[str, Any]:
        """A deferred column holds functions, which cannot be pickled."""
        return vars(self) | {"_columns": dict(self)}

    @property
    def columns(self) -> dict[str, Column]:
        """The columns, of which those that have not been read stay deferred.

        :meta private:
        """
        return {name: current(column) for name, column in self._columns.items()}

    def differs_in(self, name: str, earlier: "Batch") -> bool:
        """Return whether a column has been added or replaced since `earlier`.

        :meta private:
        """
        before = earlier._columns.get(name)
        return before is None or current(before) is not current(self._columns[name])

    @property
    def num_rows(self) -> int:
        """The number of rows, B."""
        return self.shape[0]

    @property
    def shape(self) -> torch.Size:
        """`[B, T]`.

        :meta private:
        """
        return self._stored("input_ids").shape

    @property
    def device(self) -> torch.device:
        """Where the columns are.

        :meta private:
        """
        return self._stored("input_ids").device

    @property
    def lengths(self) -> Tensor:
        """`[B]` on the CPU: the number of tokens in each row.

        :meta private:
        """
        return torch.from_numpy(self._lengths.copy())

    @cached_property
    def _lengths(self) -> NDArray[np.int64]:
        if isinstance(mask := self._stored("attention_mask"), Unpadded):
            return np.array([len(row) for row in mask.stored_rows()], dtype=np.int64)
        return np.array(mask.sum(1).tolist(), dtype=np.int64)

    def _stored(self, name: str) -> Tensor | Unpadded:
        column = current(self._columns[name])
        return column if isinstance(column, Unpadded) else read(column)

    @property
    def images(self) -> tuple[tuple[Image, ...], ...]:
        """Each row's images, in the order of its placeholder tokens. They travel with the row."""
        return self._images or ((),) * self.num_rows

    def with_columns(self, **columns: Column) -> "Batch":
        """Return a batch with these columns added or replaced."""
        batch = self._with_same_rows(self._columns | columns)
        if "attention_mask" in columns:
            vars(batch).pop("_lengths", None)
        return batch

    def as_prepared(self) -> "Batch":
        """Return the batch, marked as holding an algorithm's own columns.

        :meta private:
        """
        batch = self._with_same_rows(self._columns)
        batch.prepared = True
        return batch

    def _with_same_rows(self, columns: Mapping[str, Column]) -> "Batch":
        batch = Batch(columns, prepared=self.prepared)
        # Any lengths that are known go along, as counting them again would wait for the device.
        vars(batch).update(vars(self), _columns=batch._columns)
        return batch

    def reward_parts(self) -> list[tuple[Tensor, Tensor]]:
        """Return each `rewards/NAME` with its `weights/NAME` or 1, or else just `rewards`.

        :meta private:
        """
        ones = torch.ones(self.num_rows, device=self.device)
        labels = [name.removeprefix("rewards/") for name in self if name.startswith("rewards/")]
        parts = [(self[f"rewards/{label}"], self.get(f"weights/{label}", ones)) for label in labels]
        return parts or [(self["rewards"], ones)]

    def require(self, *names: str) -> None:
        """Check that the batch has these columns."""
        if missing := [name for name in names if name not in self]:
            raise InputError(f"The batch lacks {', '.join(missing)}. It has: {', '.join(self)}.")

    def select(self, rows: Sequence[int] | Tensor) -> "Batch":
        """Return these rows, without the padding that none of them needs."""
        index = torch.as_tensor(rows, dtype=torch.long)
        numbers, index = index.cpu().numpy(), index.to(self.device, non_blocking=True)
        lengths = self._lengths[numbers]
        width = int(lengths.max(initial=0))
        columns = map_columns(
            self._columns,
            lambda column: column[index, :width] if column.ndim > 1 else column[index],
            lambda column: replace(column, rows=column.rows[numbers], width=width),
        )
        images = self._images and [self._images[row] for row in numbers.tolist()]
        batch = Batch(columns, images=images, prepared=self.prepared)
        batch._lengths = lengths
        if self.teacher_prompts:
            batch.teacher_prompts = tuple(self.teacher_prompts[row] for row in numbers.tolist())
        return batch

    def to(self, device: torch.device) -> "Batch":
        """Return the batch on `device`."""
        # A tensor's device has an index, even if the one that was asked for has none.
        device = torch.empty(0, device=device).device
        columns = self.columns.values()
        if self.device == device and all(getattr(c, "device", device) == device for c in columns):
            return self
        return self._with_same_rows(
            map_columns(self._columns, lambda c: c.to(device), lambda c: replace(c, device=device))
        )

    def sequences(self) -> list[list[int]]:
        """Return each row's tokens, without padding."""
        return [row.tolist() for row in self.token_arrays()]

    def token_arrays(self) -> Sequence[Any]:
        """Return what `sequences` does as arrays, which are quickest to pack. They are not copies.

        :meta private:
        """
        column = self._stored("input_ids")
        if isinstance(column, Unpadded) and column.dtype is not None:
            rows = column.stored_rows()
        else:
            rows = list(read(column).cpu().numpy())
        return [row[:length] for row, length in zip(rows, self._lengths.tolist(), strict=True)]

    @classmethod
    def from_traces(cls, traces: Sequence[Trace], **columns: Tensor) -> "Batch":
        """Collate traces, one to a row, beside any further `[B]` columns."""
        return cls({**columns, **collate(traces)}, images=[trace.images for trace in traces])

    @classmethod
    def from_groups(cls, groups: Sequence[Sequence[Episode]], **constants: float) -> "Batch":
        """Collate groups of scored episodes. Each of `constants` becomes a `[B]` column."""
        rows = [
            (group_id, episode, _with_images_of(episode, trace))
            for group_id, group in enumerate(groups)
            for episode in group
            for trace in episode.traces
        ]
        sizes = torch.tensor([len(e.traces) for group in groups for e in group], dtype=torch.long)
        labels = rows[0][1].rewards if rows else ()
        return cls.from_traces(
            [trace for _, _, trace in rows],
            rewards=_scores([episode.reward for _, episode, _ in rows]),
            **{f"rewards/{k}": _scores([e.rewards.get(k) for _, e, _ in rows]) for k in labels},
            group_ids=torch.tensor([group_id for group_id, _, _ in rows], dtype=torch.long),
            episode_ids=torch.arange(len(sizes)).repeat_interleave(sizes),
            truncated=torch.tensor([e.truncated for _, e, _ in rows], dtype=torch.bool),
            **{name: torch.full((len(rows),), value) for name, value in constants.items()},
        )

    @classmethod
    def from_examples(cls, examples: Sequence[Example]) -> "Batch":
        """Collate offline rows. The sequences of one row form a group.

        :meta private:
        """
        return cls.from_traces(
            [trace for example in examples for trace in example.traces],
            rewards=torch.tensor([reward for example in examples for reward in example.rewards]),
            group_ids=torch.tensor([i for i, e in enumerate(examples) for _ in e.traces]),
        )

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> "Batch":
        """Check a plain dict and bring it into the batch's form.

        `labels` (with -100 on untrained tokens) can stand in for `loss_mask`, and None for a
        missing reward. Padding may be on either side: it is moved to the right.
        """
        if isinstance(values, Batch):
            return values
        columns = {name: _as_tensor(name, value) for name, value in values.items()}
        cls(columns).require("input_ids")
        input_ids = columns["input_ids"]
        if input_ids.ndim != 2:
            raise InputError(f"input_ids must be [B, T], but is {list(input_ids.shape)}.")
        columns = {name: column.to(input_ids.device) for name, column in columns.items()}
        for name, column in columns.items():
            if column.shape[:2] not in (input_ids.shape, input_ids.shape[:1]):
                raise InputError(
                    f"'{name}' is {list(column.shape)}, but must be [B] or [B, T] like input_ids "
                    f"{list(input_ids.shape)}. Position t describes token t, prompt included."
                )
        if "labels" in columns:
            columns.setdefault("loss_mask", columns.pop("labels") != _IGNORED_LABEL)
        cls(columns).require("loss_mask")
        real = columns.get("attention_mask", torch.ones_like(input_ids)).bool()
        # Nothing predicts a row's first token, so it cannot be trained on.
        loss_mask = columns["loss_mask"].bool() & real & (real.cumsum(1) > 1)
        columns.update(attention_mask=real, loss_mask=loss_mask)
        order = (~real).to(torch.int8).argsort(dim=1, stable=True)
        rows = torch.arange(len(order), device=order.device)[:, None]
        return cls({name: c[rows, order] if c.ndim > 1 else c for name, c in columns.items()})


def _scores(values: Sequence[float | None]) -> Tensor:
    return torch.tensor([math.nan if v is None else v for v in values], dtype=torch.float32)


def _with_images_of(episode: Episode, trace: Trace) -> Trace:
    """A trace that was rebuilt, or read back from a checkpoint, has its task's images."""
    images = episode.task.images
    return replace(trace, images=images) if images and not trace.images else trace


def _as_tensor(name: str, value: Any) -> Tensor:
    if isinstance(value, list | tuple):
        value = [math.nan if item is None else item for item in value]
    try:
        return torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"The batch's '{name}' is not a tensor of numbers: {error}") from error
