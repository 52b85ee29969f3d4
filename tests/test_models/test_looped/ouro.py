"""Tiny looped models, and Ouro written out from its equations, with no code of ThinkRL's."""

import torch
from transformers import AutoModelForCausalLM

import thinkrl.models  # noqa: F401
from tests import tiny

DEPTH = 3
SIZES = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 48}


def make_model(**changes):
    """No norm's weight is 1 and the gate has a bias, so that a mix-up of them shows."""
    model = tiny.make_model("ouro", **{**SIZES, "total_ut_steps": DEPTH, **changes})
    for weight in model.parameters():
        if weight.ndim == 1:
            torch.nn.init.uniform_(weight, 0.2, 0.8)
    return model.eval()


def save_model(folder, tokenizer=None, **changes):
    make_model(**changes).save_pretrained(folder)
    (tokenizer or tiny.make_tokenizer()).save_pretrained(folder)
    return folder


def load(folder, **changes):
    return AutoModelForCausalLM.from_pretrained(folder, **changes)


def slow_loops(model, ids, depth=DEPTH):
    """Logits `[T, loops, vocabulary]` and the exit distribution `[T, loops]` of one sequence."""
    weights = dict(model.named_parameters())

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T

    def norm(x, name):
        return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt() * weights[f"{name}.weight"]

    def rotate(x):
        angles = torch.arange(len(x))[:, None] / 1e6 ** (torch.arange(4) / 4)
        a, b = x[:, :4], x[:, 4:]
        cos, sin = angles.cos(), angles.sin()
        return torch.cat([a * cos - b * sin, b * cos + a * sin], 1)

    def attention(x, name):
        q, k, v = (linear(x, f"{name}.{part}_proj").split(8, 1) for part in "qkv")
        future = torch.full((len(x), len(x)), -torch.inf).triu(1)
        heads = [
            (rotate(q[i]) @ rotate(k[i // 2]).T / 8**0.5 + future).softmax(1) @ v[i // 2]
            for i in range(4)
        ]
        return linear(torch.cat(heads, 1), f"{name}.o_proj")

    def mlp(x, name):
        gate, up = linear(x, f"{name}.gate_proj"), linear(x, f"{name}.up_proj")
        return linear(gate * gate.sigmoid() * up, f"{name}.down_proj")

    h, left, logits, exits = weights["model.embed_tokens.weight"][ids], torch.ones(len(ids)), [], []
    for loop in range(1, depth + 1):
        for layer in ("model.layers.0", "model.layers.1"):
            attended = attention(norm(h, f"{layer}.input_layernorm"), f"{layer}.self_attn")
            h = h + norm(attended, f"{layer}.input_layernorm_2")
            added = mlp(norm(h, f"{layer}.post_attention_layernorm"), f"{layer}.mlp")
            h = h + norm(added, f"{layer}.post_attention_layernorm_2")
        h = norm(h, "model.norm")
        logits.append(linear(h, "lm_head"))
        gate = linear(h, "model.early_exit_gate")[:, 0] + weights["model.early_exit_gate.bias"]
        exits.append(left if loop == depth else left * gate.sigmoid())
        left = left * (1 - gate.sigmoid())
    return torch.stack(logits, 1), torch.stack(exits, 1)


def slow_scores(model, rows, temperature=1.0):
    """Each loop's log-probs and the exit distribution, `[B, T, loops]`, 0 outside the loss mask."""
    scored = []
    for ids in rows["input_ids"]:
        logits, exits = slow_loops(model, ids[:-1])
        logprobs = (logits / temperature).log_softmax(-1)[torch.arange(len(exits)), :, ids[1:]]
        scored.append(torch.nn.functional.pad(torch.stack([logprobs, exits]), (0, 0, 1, 0)))
    return (torch.stack(scored, 1) * rows["loss_mask"][..., None]).unbind()
