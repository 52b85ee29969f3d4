"""Episodes that were sampled ahead, as JSON for a checkpoint. Their tasks are rendered again."""

import base64
import json
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

import numpy as np

from thinkrl.data.records import Episode, Task, Trace


def store_groups(groups: Sequence[Sequence[Episode]], tasks: Sequence[Task]) -> list[Any] | None:
    """Return each task's unscored group as JSON values, or None if it is to be sampled again.

    That is so if an episode has failed, as whatever stops the run may be the cause, or if it holds
    something other than text, numbers and the task's own images.
    """
    if any(episode.failures for group in groups for episode in group):
        return None
    stored = [
        [_stored(episode, task) for episode in group]
        for group, task in zip(groups, tasks, strict=True)
    ]
    try:
        json.dumps(stored)
    except (TypeError, ValueError):
        return None
    return stored


def restore_groups(stored: Sequence[Any], tasks: Sequence[Task]) -> list[list[Episode]]:
    """Return the episodes that `store_groups` was given, for the same tasks."""
    return [
        [_restored(values, task) for values in group]
        for group, task in zip(stored, tasks, strict=True)
    ]


def _stored(episode: Episode, task: Task) -> dict[str, Any]:
    # An environment's opening message changes the task.
    rendered = _values(task)
    changes = {k: v for k, v in _values(episode.task).items() if v is not rendered[k]}
    traces = [_values(trace) for trace in episode.traces]
    for trace in traces:
        if trace["images"] == task.images:
            del trace["images"]
        if (experts := trace.pop("routed_experts")) is not None:
            data = base64.b64encode(experts.tobytes()).decode()
            trace["routed_experts"] = {
                "dtype": experts.dtype.str,
                "shape": experts.shape,
                "data": data,
            }
    return _values(episode) | {"task": changes, "messages": episode.turns, "traces": traces}


def _restored(values: Mapping[str, Any], task: Task) -> Episode:
    traces = [_restored_trace({"images": task.images, **t}) for t in values["traces"]]
    task = replace(task, **_with_tuples(values["task"]))
    own = {"task": task, "messages": (*task.messages, *values["messages"]), "traces": traces}
    return Episode(**_with_tuples({**values, **own}))


def _restored_trace(values: dict[str, Any]) -> Trace:
    if (stored := values.get("routed_experts")) is not None:
        experts = np.frombuffer(base64.b64decode(stored["data"]), stored["dtype"])
        values["routed_experts"] = experts.reshape(stored["shape"]).copy()
    return Trace(**_with_tuples(values))


def _values(record: Episode | Task | Trace) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in fields(record)}


def _with_tuples(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: tuple(v) if isinstance(v, list) else v for key, v in values.items()}
