import json
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests import tiny
from tests.test_models.test_looped import ouro
from thinkrl import InputError
from thinkrl.models.config import ModelConfig
from thinkrl.models.loading.source import ModelSource
from thinkrl.models.looped.ouro import exit_distribution
from thinkrl.models.looped.policy import LoopedPolicy
from thinkrl.sampling import LocalSampler, Request, SamplingParams

IDS = torch.randint(tiny.VOCAB_SIZE, (24,), generator=torch.Generator().manual_seed(0))
PUBLIC_CONFIG = {
    "model_type": "ouro",
    "architectures": ["OuroForCausalLM"],
    "auto_map": {"AutoConfig": "configuration_ouro.OuroConfig"},
    "vocab_size": 49152,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "head_dim": 128,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 1000000,
    "rope_scaling": None,
    "max_position_embeddings": 65536,
    "tie_word_embeddings": False,
    "total_ut_steps": 4,
    "early_exit_threshold": 1.0,
    "layer_types": ["full_attention"] * 24,
    "use_sliding_window": False,
    "sliding_window": None,
    "max_window_layers": 24,
}


def read_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(PUBLIC_CONFIG | changes))
    return AutoConfig.from_pretrained(folder, trust_remote_code=False)


def test_the_public_config_has_the_public_tensors(tmp_path):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(read_config(tmp_path))

    parts = [f"self_attn.{p}_proj" for p in "qkvo"]
    parts += [f"mlp.{p}_proj" for p in ("gate", "up", "down")]
    parts += [f"{p}_layernorm{n}" for p in ("input", "post_attention") for n in ("", "_2")]
    names = {f"model.layers.{n}.{part}.weight" for n in range(24) for part in parts}
    names |= {f"model.{part}.weight" for part in ("embed_tokens", "norm", "early_exit_gate")}
    assert model.state_dict().keys() == names | {"model.early_exit_gate.bias", "lm_head.weight"}
    assert len(model.state_dict()) == 269
    assert model.num_parameters() == 1_434_652_673
    assert model.config.rope_parameters["rope_theta"] == 1e6


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"use_sliding_window": True}, "full attention"), ({"early_exit_step": 4}, "above any")],
)
def test_a_config_that_cannot_be_followed_is_refused(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        read_config(tmp_path, **changes)


def test_the_exit_distribution_of_a_worked_example():
    gates = torch.tensor([[0.2, 0.5, 0.5, 0.9], [0.2, 1.0, 0.5, 0.0]]).logit()
    expected = torch.tensor([[0.2, 0.4, 0.2, 0.2], [0.2, 0.8, 0, 0]])
    torch.testing.assert_close(exit_distribution(gates), expected)
    assert exit_distribution(gates.bfloat16()).dtype == torch.float32
    assert exit_distribution(torch.zeros(1)).tolist() == [1]


@torch.no_grad()
def test_logits_equal_those_of_a_slow_loop_under_every_exit_rule():
    logits, exits = ouro.slow_loops(ouro.make_model(), IDS)
    first = [next(t for t in range(3) if sum(p[: t + 1]) >= 0.8) for p in exits.tolist()]
    assert set(first) == {0, 1, 2}
    by_threshold = logits[range(len(IDS)), first]

    for changes, expected in (
        ({}, logits[:, -1]),
        ({"attn_implementation": "eager"}, logits[:, -1]),
        ({"total_ut_steps": 5}, ouro.slow_loops(ouro.make_model(), IDS, depth=5)[0][:, -1]),
        ({"early_exit_step": 1, "early_exit_threshold": 0.8}, logits[:, 1]),
        ({"early_exit_threshold": 0.8, "use_weighted_exit": True}, by_threshold),
        ({"use_weighted_exit": True}, (logits * exits[..., None]).sum(1)),
    ):
        actual = ouro.make_model(**changes)(IDS[None]).logits[0]
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@torch.no_grad()
def test_a_threshold_of_one_means_the_last_loop_even_if_the_gate_saturates():
    model = ouro.make_model(early_exit_threshold=1.0)
    model.model.early_exit_gate.bias.fill_(100)
    expected = ouro.slow_loops(model, IDS)[0][:, -1]
    torch.testing.assert_close(model(IDS[None]).logits[0], expected, atol=1e-4, rtol=0)


@torch.no_grad()
def test_the_hidden_states_are_those_after_each_loop():
    model = ouro.make_model()
    states = torch.stack(model(IDS[None], output_hidden_states=True).hidden_states[1:], 2)[0]
    actual = model.lm_head(states), model.model.exit_probs(states)
    torch.testing.assert_close(actual, ouro.slow_loops(model, IDS), atol=1e-4, rtol=0)


PROMPTS = [[5, 6, 7, 8, 9, 10, 11], [5, 6, 30], [12]]
NUM_NEW = 6


@cache
@torch.no_grad()
def slow_greedy():
    """The tokens and logits of decoding without any cache."""
    model, tokens, logits = ouro.make_model(), [], []
    for ids in map(list, PROMPTS):
        for _ in range(NUM_NEW):
            logits.append(ouro.slow_loops(model, torch.tensor(ids))[0][-1, -1])
            ids.append(int(logits[-1].argmax()))
        tokens.append(ids[-NUM_NEW:])
    return tokens, torch.stack(logits).view(len(PROMPTS), NUM_NEW, -1)


@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"cache_implementation": "static"}])
@pytest.mark.parametrize("rows", [slice(0, 3), slice(1, 2)], ids=["left-padded", "single"])
def test_generate_agrees_with_decoding_without_a_cache(rows, options):
    width = max(map(len, PROMPTS[rows]))
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in PROMPTS[rows]])

    output = ouro.make_model(eos_token_id=None).generate(
        ids,
        attention_mask=(ids != 0).long(),
        max_new_tokens=NUM_NEW,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )

    tokens, logits = slow_greedy()
    assert output.sequences[:, width:].tolist() == tokens[rows]
    torch.testing.assert_close(torch.stack(output.logits, 1), logits[rows], atol=1e-4, rtol=0)


@pytest.mark.parametrize("fast_path", [True, False])
def test_the_sampler_agrees_with_decoding_without_a_cache(fast_path):
    policy = LoopedPolicy(ouro.make_model(), fast_path=fast_path)
    sampler = LocalSampler(policy, tiny.make_tokenizer(), stop_tokens=(), max_concurrent=4)
    params = SamplingParams(max_new_tokens=NUM_NEW, temperature=0)

    traces = sampler.sample([Request(tuple(prompt), params) for prompt in PROMPTS * 2])

    assert policy.is_fast_for(100) == fast_path
    assert [list(trace.completion_ids) for trace in traces] == slow_greedy()[0] * 2


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("model.layers.1.input_layernorm_2.weight", "missing"),
        ("lm_head.weight", "missing"),
        ("model.layers.0.self_attn.q_proj.bias", "unexpected"),
    ],
)
def test_a_missing_or_unexpected_tensor_is_an_error(tmp_path, name, fault):
    file = ouro.save_model(tmp_path) / "model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    if tensors.pop(name, None) is None:
        tensors[name] = torch.zeros(32)
    save_file(tensors, file, {"format": "pt"})

    with pytest.raises(ValueError, match=f"{name} is {fault}"):
        ouro.load(tmp_path)
    with pytest.raises(InputError, match=f"{name} is {fault}"):
        ModelSource.open(ModelConfig(name=tmp_path, device="cpu")).load(trainable=True)
