"""The tensors that an algorithm trains on."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from thinkrl.data.images import Image
from thinkrl.data.records import Episode, Example, Trace
from thinkrl.utils.errors import InputError

_IGNORED_LABEL = -100
_OPTIONAL_COLUMNS = {
    "step_ids": torch.long,
    "step_rewards": torch.float32,
    "commit_steps": torch.long,
}


class Batch(Mapping[str, Tensor]):
    """An immutable mapping of right-padded `[B, T, ...]` columns and `[B]` columns.

    Position t of every column describes token t. `input_ids`, `attention_mask` and `loss_mask`
    are always there. Sampled batches add `sampler_logprobs` `[B, T]`, and `rewards` (NaN for no
    score), `group_ids`, `episode_ids`, `truncated`, `temperature` and `max_new_tokens`, each `[B]`.
    An episode has several rows if its turns do not extend each other. Traces
    that are divided into steps add `step_ids`, `step_ends` and any `step_rewards`, each `[B, T]`.
    Denoised traces add `commit_steps` `[B, T]`. Traces that hold their sampler's experts add
    `routed_experts` `[B, T, layers, k]`, which is -1 where there are none.

    Args:
        columns: The tensors, taken as they are. `from_mapping` checks them first.
        images: Each row's images, if any row has some.
        prepared: Internal. Whether an algorithm has added its own columns already.
    """

    def __init__(
        self,
        columns: Mapping[str, Tensor],
        *,
        images: Sequence[Sequence[Image]] = (),
        prepared: bool = False,
    ) -> None:
        self._columns = dict(columns)
        self._images = tuple(map(tuple, images)) if any(images) else ()
        self.prepared = prepared

    def __getitem__(self, name: str) -> Tensor:
        return self._columns[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    @property
    def num_rows(self) -> int:
        """The number of rows, B."""
        return len(self["input_ids"])

    @property
    def shape(self) -> torch.Size:
        """`[B, T]`.

        :meta private:
        """
        return self["input_ids"].shape

    @property
    def device(self) -> torch.device:
        """Where the columns are.

        :meta private:
        """
        return self["input_ids"].device

    @property
    def lengths(self) -> Tensor:
        """`[B]` on the CPU: the number of tokens in each row.

        :meta private:
        """
        return self["attention_mask"].sum(1).cpu()

    @property
    def images(self) -> tuple[tuple[Image, ...], ...]:
        """Each row's images, in the order of its placeholder tokens. They travel with the row."""
        return self._images or ((),) * self.num_rows

    def with_columns(self, **columns: Tensor) -> "Batch":
        """Return a batch with these columns added or replaced."""
        return Batch({**self, **columns}, images=self._images, prepared=self.prepared)

    def as_prepared(self) -> "Batch":
        """Return the batch, marked as holding an algorithm's own columns.

        :meta private:
        """
        return Batch(self, images=self._images, prepared=True)

    def require(self, *names: str) -> None:
        """Check that the batch has these columns."""
        if missing := [name for name in names if name not in self]:
            raise InputError(f"The batch lacks {', '.join(missing)}. It has: {', '.join(self)}.")

    def select(self, rows: Sequence[int] | Tensor) -> "Batch":
        """Return these rows, without the padding that none of them needs."""
        index = torch.as_tensor(rows, dtype=torch.long, device=self["input_ids"].device)
        width = max(self["attention_mask"][index].sum(1).tolist(), default=0)
        columns = {
            name: column[index, :width] if column.ndim > 1 else column[index]
            for name, column in self.items()
        }
        images = self._images and [self._images[row] for row in index.tolist()]
        return Batch(columns, images=images, prepared=self.prepared)

    def to(self, device: torch.device) -> "Batch":
        """Return the batch on `device`."""
        columns = {name: column.to(device) for name, column in self.items()}
        return Batch(columns, images=self._images, prepared=self.prepared)

    def sequences(self) -> list[list[int]]:
        """Return each row's tokens, without padding."""
        lengths = self["attention_mask"].sum(1).tolist()
        return [row[:n] for row, n in zip(self["input_ids"].tolist(), lengths, strict=True)]

    def token_arrays(self) -> Sequence[Sequence[int]]:
        """Return what `sequences` does, in the form that is quickest to pack.

        :meta private:
        """
        return self.sequences()

    @classmethod
    def from_traces(cls, traces: Sequence[Trace], **columns: Tensor) -> "Batch":
        """Collate traces, one to a row, beside any further `[B]` columns."""
        columns["input_ids"] = _pad([trace.token_ids for trace in traces], torch.long)
        columns["loss_mask"] = _pad([trace.loss_mask for trace in traces], torch.bool)
        columns["attention_mask"] = _pad([[True] * len(t.token_ids) for t in traces], torch.bool)
        logprobs = [t.sampler_logprobs for t in traces if t.sampler_logprobs is not None]
        if len(logprobs) == len(traces):
            columns["sampler_logprobs"] = _pad(logprobs, torch.float32)
        for name, dtype in _OPTIONAL_COLUMNS.items():
            if any(getattr(trace, name) is not None for trace in traces):
                rows = [getattr(trace, name) or (0,) * len(trace.token_ids) for trace in traces]
                columns[name] = _pad(rows, dtype)
        if given := [t.routed_experts for t in traces if t.routed_experts is not None]:
            shape = *columns["input_ids"].shape, *given[0].shape[1:]
            experts = np.full(shape, -1, np.result_type(*{array.dtype for array in given}))
            for row, trace in zip(experts, traces, strict=True):
                if trace.routed_experts is not None:
                    row[: len(trace.routed_experts)] = trace.routed_experts
            columns["routed_experts"] = torch.from_numpy(experts)
        if (ids := columns.get("step_ids")) is not None:
            # The numbers rise along a row, and a step may have untrained tokens in its middle.
            later = nn.functional.pad(ids.masked_fill(ids == 0, 2**62), (0, 1), value=2**62)[:, 1:]
            columns["step_ends"] = (ids > 0) & (ids < later.flip(1).cummin(1).values.flip(1))
        return cls(columns, images=[trace.images for trace in traces])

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
        rewards = [math.nan if e.reward is None else e.reward for _, e, _ in rows]
        return cls.from_traces(
            [trace for _, _, trace in rows],
            rewards=torch.tensor(rewards, dtype=torch.float32),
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


def _with_images_of(episode: Episode, trace: Trace) -> Trace:
    """A trace that was rebuilt, or read back from a checkpoint, has its task's images."""
    images = episode.task.images
    return replace(trace, images=images) if images and not trace.images else trace


def _pad(rows: Sequence[Sequence[float]], dtype: torch.dtype) -> Tensor:
    if not rows:
        return torch.zeros(0, 0, dtype=dtype)
    return pad_sequence([torch.tensor(row, dtype=dtype) for row in rows], batch_first=True)


def _as_tensor(name: str, value: Any) -> Tensor:
    if isinstance(value, list | tuple):
        value = [math.nan if item is None else item for item in value]
    try:
        return torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"The batch's '{name}' is not a tensor of numbers: {error}") from error
