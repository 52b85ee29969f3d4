from dataclasses import replace

import pytest

from tests.test_rewards.episodes import make_episode
from thinkrl import InputError
from thinkrl.data import Trace
from thinkrl.rewards import Failure
from thinkrl.rewards.shape import FormatReward, LengthReward


@pytest.mark.parametrize(
    ("completion", "options", "expected"),
    [
        ("\n<think>a\nb</think> 7", {}, 1),
        ("<think>a</think>", {}, 0),
        ("<think> </think>7", {}, 0),
        ("<think>a 7", {}, 0),
        ("7 <think>a</think> 7", {}, 0),
        ("<think>a</think><think>b</think>7", {}, 0),
        ("a</think>7", {}, 0),
        ("a</think>7", {"prefilled": True}, 1),
        ("<think>a</think>\n<answer>7</answer>\n", {"answer_tags": True}, 1),
        ("<think>a</think>7", {"answer_tags": True}, 0),
        ("<think>a</think><answer>7</answer> or 8", {"answer_tags": True}, 0),
    ],
)
def test_format(completion, options, expected):
    assert FormatReward(**options).score([make_episode(completion)]) == [expected]


def test_length_falls_evenly_from_free_to_limit():
    episodes = [make_episode("word " * count) for count in (1, 2, 3, 6, 9)]
    assert LengthReward(free=2, limit=6, unit="words").score(episodes) == [0, 0, -0.25, -1, -1]
    assert LengthReward(limit=10, unit="characters").score(episodes[:1]) == [-0.5]
    assert LengthReward(limit=8).score([make_episode("two tokens, whatever the text")]) == [-0.25]


def test_length_in_tokens_needs_tokens():
    episode = replace(make_episode("from a server"), traces=(Trace((), ()),))
    assert isinstance(LengthReward(limit=8).score([episode])[0], Failure)
    with pytest.raises(InputError, match="below 'limit'"):
        LengthReward(limit=8, free=8)
