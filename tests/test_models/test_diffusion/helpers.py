"""Tiny diffusion models, and a reference that runs them on one sequence at a time."""

from functools import cache

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests import tiny
from thinkrl.data.batch import Batch
from thinkrl.data.records import Trace
from thinkrl.models import DiffusionConfig, DiffusionPolicy
from thinkrl.sampling import Request, SamplingParams
from thinkrl.sampling.denoising import DenoisingSampler

MASK = 3
KINDS = ("Dream", "llada")
ESTIMATORS = ("one_step", "coupled", "trajectory", "elbo")


def make_model(kind="Dream", **changes):
    sizes = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 48}
    return tiny.make_model(kind, **sizes | {"mask_token_id": MASK} | changes).eval()


def make_policy(model=None, tokenizer=None, **settings):
    return DiffusionPolicy(model or make_model(), DiffusionConfig(**settings), tokenizer)


@cache
def byte_tokenizer():
    """A token for each byte, so that a character beyond ASCII takes several."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocab = {token: index for index, token in enumerate([*tiny.SPECIAL_TOKENS, *alphabet])}
    backend = Tokenizer(models.BPE(vocab, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(tiny.SPECIAL_TOKENS)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>")


def logits_of(model, tokens):
    """Return `[T, vocabulary]`, in which row t predicts token t."""
    logits = model(input_ids=torch.as_tensor(tokens)[None]).logits[0]
    return torch.cat([logits[:1], logits[:-1]]) if model.config.model_type == "Dream" else logits


def logprobs_under(model, tokens, masked, temperature=1.0):
    """Return the log-prob `[T]` of each token when those that are `masked` are hidden."""
    tokens = torch.as_tensor(tokens)
    logits = logits_of(model, torch.where(torch.as_tensor(masked), MASK, tokens))
    return torch.distributions.Categorical(logits=logits / temperature).log_prob(tokens)


def written(*rows):
    """A batch of (prompt, answer) pairs of token ids."""
    return Batch.from_traces(
        [Trace((*p, *a), (False,) * len(p) + (True,) * len(a)) for p, a in rows]
    )


def sampled(policy):
    """Two groups of answers, some of which stop before the canvas ends."""
    params = SamplingParams(max_new_tokens=7, denoising={"steps": 3})
    prompts = [(1, 9, 8)] * 3 + [(1, 20, 21, 22, 23, 24)] * 3
    sampler = DenoisingSampler(policy, tiny.make_tokenizer(), stop_tokens=range(4, 14))
    traces = sampler.sample([Request(prompt, params, i) for i, prompt in enumerate(prompts)])
    assert not all(trace.loss_mask[-1] for trace in traces)
    rewards = torch.tensor([0.0, 1.0, 0.5, 1.0, 0.0, 0.2])
    return Batch.from_traces(traces, rewards=rewards, group_ids=torch.arange(6) // 3)
