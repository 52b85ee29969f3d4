"""Requests that join while others decode."""

import threading
from concurrent.futures import CancelledError

import pytest

from tests import tiny
from tests.test_sampling.test_cache import ask, assert_as_transformers, make_model, tokens
from tests.test_sampling.test_local import make_sampler
from thinkrl import InputError, ThinkRLError
from thinkrl.models import CausalPolicy
from thinkrl.sampling import LocalSampler
from thinkrl.sampling.queues import open_queue


@pytest.mark.parametrize("architecture", ["gpt_oss", "qwen3_5_text"])
def test_a_request_from_another_thread_overtakes_one_that_is_decoding(architecture):
    model, joined = make_model(architecture), []
    sampler = make_sampler(model, stop_tokens=[])
    requests = [ask(tokens(40), 60), ask(tokens(45), 5, 1)]

    with open_queue(sampler) as queue:
        first = queue.submit(requests[0])
        assert queue.step()
        assert queue.step()
        thread = threading.Thread(target=lambda: joined.append(queue.submit(requests[1])))
        thread.start()
        thread.join()
        while not joined[0].done():
            queue.step()
        assert not first.done()
        while queue.step():
            pass

    traces = [first.result(), joined[0].result()]
    plain = make_sampler(model, fast_path=False, stop_tokens=[]).sample(requests)
    assert [trace.token_ids for trace in traces] == [trace.token_ids for trace in plain]
    assert_as_transformers(model, traces)


def test_a_bad_request_fails_alone_and_no_future_is_left_open():
    sampler = make_sampler(make_model(), stop_tokens=[], max_cache_gb=1e-4)
    with open_queue(sampler) as queue:
        empty, huge, sound, endless, dropped = (
            queue.submit(ask(tokens(length), count))
            for length, count in [(0, 1), (900, 1), (3, 2), (3, 200), (3, 1)]
        )
        dropped.cancel()
        while not sound.done():
            queue.step()

    assert isinstance(empty.exception(0), InputError)
    assert "cannot hold" in str(huge.exception(0))
    assert len(sound.result().completion_ids) == 2
    assert isinstance(endless.exception(0), ThinkRLError)
    with pytest.raises(CancelledError):
        queue.submit(ask(tokens(3), 1)).result(0)


def test_a_subclass_that_overrides_sample_still_has_it_called():
    class Own(LocalSampler):
        def sample(self, requests):
            return [len(requests)] * len(requests)

    with open_queue(Own(CausalPolicy(make_model()), tiny.make_tokenizer())) as queue:
        futures = [queue.submit(ask((5,), 1)) for _ in range(2)]
        assert (queue.step(), queue.step()) == (True, False)
    assert [future.result() for future in futures] == [2, 2]
