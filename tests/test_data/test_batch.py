import math
import pickle

import pytest
import torch

from thinkrl import InputError
from thinkrl.data import Batch, Trace


def test_masks_come_from_lengths_even_when_the_pad_id_is_a_real_token():
    batch = Batch.from_traces(
        [Trace((0, 5, 6, 0), (False, False, True, True)), Trace((5, 0), (False, True))]
    )
    assert batch["attention_mask"].tolist() == [[1, 1, 1, 1], [1, 1, 0, 0]]
    assert batch["loss_mask"].tolist() == [[0, 0, 1, 1], [0, 1, 0, 0]]
    assert batch.select([1])["input_ids"].tolist() == [[5, 0]]


def test_a_plain_dict_may_have_labels_left_padding_and_missing_rewards():
    batch = Batch.from_mapping(
        {
            "input_ids": [[9, 9, 4, 5], [6, 7, 8, 9]],
            "attention_mask": [[0, 0, 1, 1], [1, 1, 1, 1]],
            "labels": [[9, 9, 4, 5], [-100, -100, 8, 9]],
            "old_logprobs": [[0, 0, 0, -1.5], [0, 0, -2, -3]],
            "rewards": [None, 1],
        }
    )
    assert batch.sequences() == [[4, 5], [6, 7, 8, 9]]
    assert batch["loss_mask"].tolist() == [[0, 1, 0, 0], [0, 0, 1, 1]]
    assert batch["old_logprobs"][0].tolist() == [0, -1.5, 0, 0]
    assert math.isnan(batch["rewards"][0])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"old_logprobs": torch.zeros(2, 2)}, r"'old_logprobs' is \[2, 2\].*prompt included"),
        ({"rewards": [1.0]}, r"'rewards' is \[1\]"),
        ({"input_ids": [1, 2]}, r"must be \[B, T\]"),
        ({"notes": ["a", "b"]}, "'notes' is not a tensor"),
    ],
)
def test_a_malformed_dict_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        Batch.from_mapping({"input_ids": [[1, 2, 3]] * 2, "loss_mask": [[0, 1, 1]] * 2, **changes})


def three_rows():
    return Batch.from_traces([Trace(ids, (True,) * len(ids)) for ids in ((1, 2, 3), (4,), (5, 6))])


def test_selections_compose_and_may_be_empty():
    batch = three_rows().select([2, 1, 1]).select(torch.tensor([1, 0]))
    assert (batch.shape, batch.lengths.tolist()) == ((2, 2), [1, 2])
    assert pickle.loads(pickle.dumps(batch))["input_ids"].tolist() == [[4, 0], [5, 6]]
    assert batch.select([])["input_ids"].shape == (0, 0)


def test_a_column_that_was_written_to_or_replaced_is_what_a_selection_sees():
    batch = three_rows()
    batch["input_ids"][0, 1] = 9
    assert batch.select([0]).sequences() == [[1, 9, 3]]
    cut = batch.with_columns(attention_mask=torch.tensor([[True, False, False]] * 3)).select([0, 2])
    assert (cut.sequences(), cut["loss_mask"].tolist()) == ([[1], [5]], [[True], [True]])
