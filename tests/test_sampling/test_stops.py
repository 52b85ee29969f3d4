"""Finding the end of a whole completion, against checking after each token."""

import random
from functools import partial

from tests import tiny
from thinkrl.sampling import SamplingParams
from thinkrl.sampling.stops import find_end
from thinkrl.utils.tokenizer import decode

PIECES = ["a", "b", "ab", " a", "\n", "\n\n", "bab"]


def text_of(tokens):
    return "".join(PIECES[token] for token in tokens)


def token_by_token(tokens, params, stop_tokens):
    for length, token in enumerate(tokens, 1):
        if token in stop_tokens:
            return length, "stop_token"
        if any(stop in text_of(tokens[:length]) for stop in params.stop):
            return length, "stop_string"
        if length == params.max_new_tokens:
            return length, "length"
    return len(tokens), None


def test_the_end_is_where_a_loop_finds_it():
    rng, reasons = random.Random(0), set()
    for _ in range(2000):
        tokens = tuple(rng.choices(range(len(PIECES)), k=rng.randrange(1, 12)))
        stop = rng.sample(["\n\n", "bb", "a a", "aba", "\n"], rng.randrange(3))
        params = SamplingParams(max_new_tokens=rng.randrange(1, 14), stop=stop)
        stop_tokens = rng.sample(range(len(PIECES)), rng.randrange(3))
        expected = token_by_token(tokens, params, stop_tokens)
        assert find_end(tokens, params, stop_tokens, text_of) == expected
        reasons.add(expected[1])
    assert len(reasons) == 4


def test_a_long_completion_is_decoded_once():
    tokenizer, lengths = tiny.make_tokenizer(), []
    tokens = tuple(tokenizer.encode("12 " * 600 + "end", add_special_tokens=False))

    def counting(text_of, tokens):
        lengths.append(len(tokens))
        return text_of(tokens)

    params = SamplingParams(max_new_tokens=2000, stop=["end"])
    found = find_end(tokens, params, [tiny.EOS], partial(counting, partial(decode, tokenizer)))
    assert found == (1803, "stop_string")
    assert lengths == [1802, 4]
