import json
import pickle
from dataclasses import FrozenInstanceError, asdict, replace

import numpy as np
import pytest

from thinkrl import InputError
from thinkrl.data import Batch, Row, Task, Trace
from thinkrl.data.records import answered
from thinkrl.rollouts.stored_episodes import restore_groups, store_groups


def with_experts(*experts, dtype=np.int8):
    array = np.array(experts, dtype).reshape(-1, 1, 1)
    return Trace(tuple(range(len(array))), (True,) * len(array), routed_experts=array)


@pytest.mark.parametrize("values", [((3, 4), (0.0, -0.5)), ((-3, 2**40), (-0.1, -1e300))])
def test_the_fields_are_the_tuples_that_were_given(values):
    token_ids, logprobs = values
    trace = pickle.loads(pickle.dumps(Trace(token_ids, (False, True), logprobs)))
    assert (trace.token_ids, trace.sampler_logprobs, trace.step_ids) == (token_ids, logprobs, None)
    assert trace.token_ids is trace.token_ids
    assert json.dumps(asdict(trace)["loss_mask"]) == "[false, true]"
    assert {trace} == {Trace(token_ids, (False, True), logprobs)}
    assert trace != replace(trace, sampler_logprobs=None) != replace(trace, token_ids=(1, 2))
    with pytest.raises(FrozenInstanceError):
        trace.token_ids = ()


def test_tokens_that_are_not_numbers_are_refused():
    with pytest.raises(InputError, match="token_ids must be numbers"):
        Trace(("a",), (True,))


def test_a_pickle_takes_nine_bytes_a_token_even_after_the_tuples_were_read():
    trace = Trace((70_000,) * 1000, (True,) * 1000, (-0.25,) * 1000)
    assert len(trace.token_ids + trace.loss_mask + trace.sampler_logprobs) == 3000
    assert len(pickle.dumps(trace)) < 9500


def test_a_continued_trace_keeps_the_experts_that_sampled_each_token():
    first, later = with_experts(1, -1), with_experts(5, 300, -1, dtype=np.int16)
    assert first.continued_by(later) == with_experts(1, 300, -1, dtype=np.int16) != later
    assert first.continued_by(replace(later, routed_experts=None)) == with_experts(1, -1, -1)
    assert replace(first, routed_experts=None).continued_by(later) == later


def test_experts_are_stored_and_collated_in_their_own_type():
    task, traces = Task(Row({}, ""), (), (0,)), [with_experts(7, 8), Trace((1,), (True,))]
    stored = json.dumps(store_groups([[answered(task, "", t) for t in traces]], [task]))
    restored = [episode.traces[0] for episode in restore_groups(json.loads(stored), [task])[0]]
    assert restored == traces
    column = Batch.from_traces([*restored, with_experts(9)])["routed_experts"]
    assert (column.flatten(1).tolist(), column.itemsize) == ([[7, 8], [-1, -1], [9, -1]], 1)
