"""The experts that a server reports, on their way into a trace."""

from contextlib import closing

import numpy as np

from tests import tiny
from tests.test_integration.servers import KEY, settings
from tests.test_integration.stand_in import StandIn
from tests.test_models.test_experts.mixtures import make_mixture, save_mixture
from thinkrl.models import CausalPolicy
from thinkrl.sampling import Request, SamplingParams
from thinkrl.sampling.vllm import VLLMSampler


def experts_of(tokens):
    return np.array([[[token % 4, (token + 1) % 4]] for token in tokens])


def with_a_dense_first_layer(tokens):
    return np.pad(experts_of(tokens), ((0, 0), (1, 0), (0, 0)))


def test_a_trace_holds_the_layers_with_experts_up_to_its_own_end(tmp_path, caplog):
    policy = CausalPolicy(make_mixture("deepseek_v3"))
    policy.mixture.replay.turn_on()
    # The server is not told of a fifth stop string, and writes on.
    stop = ["w" * n for n in range(5, 9)] + list(tiny.CHARACTERS[:20])
    request = Request((5, 6, 7), SamplingParams(max_new_tokens=8, stop=stop), seed=1)
    with (
        StandIn(save_mixture(tmp_path, "deepseek_v3"), key=KEY) as server,
        closing(VLLMSampler(policy, tiny.make_tokenizer(), settings(server))) as sampler,
    ):
        sampler.sync_weights(0)
        assert sampler.sample([request])[0].routed_experts is None

        for report in (with_a_dense_first_layer, experts_of):
            server.settings["experts"] = report
            (trace,) = sampler.sample([request])
            assert trace.finish_reason == "stop_string"
            assert trace.routed_experts[:-1].tolist() == experts_of(trace.token_ids[:-1]).tolist()
            assert trace.routed_experts[-1].tolist() == [[-1, -1]]

        server.settings["experts"] = lambda tokens: experts_of(tokens) + 4
        assert sampler.sample([request])[0].routed_experts is None
    assert "does not fit its layers and experts" in caplog.text
