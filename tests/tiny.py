"""Tiny models and tokenizers, made on the spot, and references that share no code with ThinkRL."""

import json
import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SPECIAL_TOKENS = ["<eos>", "<bos>", "<end>", "<unk>"]
EOS, BOS, END_OF_TURN = 0, 1, 2
CHARACTERS = "0123456789+-=?:. \nabcdefghijklmnopqrstuvwxyzAUSW"
VOCAB_SIZE = len(SPECIAL_TOKENS) + len(CHARACTERS)
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<end>{{ '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)

_ATTENTION = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 48}
_HEADS = {**_ATTENTION, "head_dim": 8}
FAST_ARCHITECTURES = {
    "gpt2": {"num_attention_heads": 4, "resid_pdrop": 0.1, "attn_pdrop": 0.1},
    "llama": {**_ATTENTION, "attention_dropout": 0.1, "tie_word_embeddings": True},
    "qwen2": _ATTENTION,
    "qwen3": _HEADS,
    "phi": {**_ATTENTION, "resid_pdrop": 0.1},  # Its head has a bias.
    "opt": {"num_attention_heads": 4, "ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.2},
    "mixtral": {**_ATTENTION, "num_local_experts": 4},
}
# Windows are shorter than the tests' rows, and caps are low enough to bite.
_WINDOWED = {**_HEADS, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_DELTA_NET = {
    **_ATTENTION,
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
FAST_ARCHITECTURES |= {
    "mistral": {**_ATTENTION, "sliding_window": 5},
    "olmo3": _WINDOWED,
    "gemma2": {**_WINDOWED, "attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0},
    "gemma3_text": _WINDOWED,
    "gemma4_text": {  # Its last two layers reuse the keys of the first two.
        **_WINDOWED,
        "num_hidden_layers": 4,
        "layer_types": _WINDOWED["layer_types"] * 2,
        "num_kv_shared_layers": 2,
        "global_head_dim": 16,
        "final_logit_softcapping": 2.0,
        "vocab_size_per_layer_input": VOCAB_SIZE,
        "hidden_size_per_layer_input": 8,
    },
    "gpt_oss": {**_WINDOWED, "num_local_experts": 4, "num_experts_per_tok": 2},  # It has sinks.
    "qwen3_moe": {**_HEADS, **_EXPERTS},
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": {**_DELTA_NET, **_EXPERTS, "shared_expert_intermediate_size": 16},
    "deepseek_v3": {  # Its keys are wider than its values.
        **_ATTENTION,
        "num_key_value_heads": 4,
        "kv_lora_rank": 8,
        "q_lora_rank": 8,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 8,
        "v_head_dim": 8,
        "first_k_dense_replace": 1,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "n_group": 1,
        "topk_group": 1,
    },
    "granitemoehybrid": {  # Mamba2, and scaled logits.
        **_ATTENTION,
        "layer_types": ["linear_attention", "full_attention"],
        "mamba_n_heads": 4,
        "mamba_d_state": 8,
        "mamba_chunk_size": 8,
        "num_local_experts": 4,
        "shared_intermediate_size": 16,
        "logits_scaling": 2.0,
    },
    "lfm2": {**_ATTENTION, "layer_types": ["conv", "full_attention"]},
}
FALLBACK_ARCHITECTURES = {
    "bloom": {"num_attention_heads": 4},  # ALiBi
    "mamba": {"state_size": 4},  # Its scan takes no initial state.
}
ARCHITECTURES = FAST_ARCHITECTURES | FALLBACK_ARCHITECTURES


def make_model(architecture="llama", *, seed=0, auto_class=AutoModelForCausalLM, **changes):
    """Weights are larger than usual, so that attention to the wrong token shows."""
    settings = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "max_position_embeddings": 128,
        "initializer_range": 0.2,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        "pad_token_id": None,
        **ARCHITECTURES.get(architecture, {}),
        **changes,
    }
    torch.manual_seed(seed)
    return auto_class.from_config(AutoConfig.for_model(architecture, **settings))


def make_tokenizer(*, chat_template=CHAT_TEMPLATE, adds_bos=True, reverse=False):
    """One token per character, and no pad token."""
    characters = CHARACTERS[::-1] if reverse else CHARACTERS
    vocab = {token: index for index, token in enumerate([*SPECIAL_TOKENS, *characters])}
    backend = Tokenizer(models.WordLevel(vocab, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens(SPECIAL_TOKENS)
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing(
            single="<bos> $A", special_tokens=[("<bos>", BOS)]
        )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<bos>",
        eos_token="<eos>",
        unk_token="<unk>",
        chat_template=chat_template,
    )


def save_model(folder, architecture="llama", tokenizer=None, **changes):
    make_model(architecture, **changes).save_pretrained(folder)
    (tokenizer or make_tokenizer()).save_pretrained(folder)
    return folder


def grouped_rows(num_groups=3, group_size=4, seed=0):
    """A plain-dict batch: groups share a prompt, prompts share a start, lengths all differ."""
    rng = random.Random(seed)

    def tokens(count):
        return [rng.randrange(VOCAB_SIZE) for _ in range(count)]

    system, rows = tokens(4), []
    for _ in range(num_groups):
        prompt = system + tokens(rng.randint(1, 6))
        answers = [tokens(rng.randint(1, 9)) for _ in range(group_size)]
        answers[-1] = answers[0][:2] + answers[-1]
        rows += [(prompt, answer) for answer in answers]
    width = max(len(prompt) + len(answer) for prompt, answer in rows)

    def padded(lists):
        return torch.tensor([row + [0] * (width - len(row)) for row in lists])

    return {
        "input_ids": padded(p + a for p, a in rows),
        "attention_mask": padded([1] * len(p + a) for p, a in rows),
        "loss_mask": padded([0] * len(p) + [1] * len(a) for p, a in rows),
        "rewards": torch.tensor([rng.random() for _ in rows]),
        "group_ids": torch.arange(num_groups).repeat_interleave(group_size),
    }


def score_one_by_one(model, rows, temperature=1.0):
    """Log-probs and entropies `[B, T]` from transformers alone: one row at a time, no padding."""
    model.eval()
    logprobs, entropies = [], []
    for ids, real, trained in zip(
        rows["input_ids"], rows["attention_mask"], rows["loss_mask"], strict=True
    ):
        length = int(real.sum())
        logits = model(input_ids=ids[None, :length], use_cache=False).logits[0, -length:-1]
        distribution = torch.distributions.Categorical(logits=logits / temperature)
        padding = (1, len(ids) - length)
        logprobs.append(torch.nn.functional.pad(distribution.log_prob(ids[1:length]), padding))
        logprobs[-1] = logprobs[-1] * trained
        entropies.append(torch.nn.functional.pad(distribution.entropy(), padding) * trained)
    return torch.stack(logprobs), torch.stack(entropies)


def gradient_of(loss, model):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
    return torch.cat([gradient.flatten() for gradient in gradients])


def applied_gradient(algorithm, batch):
    """The gradient that reaches the optimiser in one `training_step`. Adam would hide its scale."""
    seen = []

    def record(optimizer, *_):
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        seen.append(torch.cat([w.grad.flatten() for w in weights if w.grad is not None]))

    hook = algorithm.engine.optimizer.register_step_pre_hook(record)
    algorithm.training_step(batch)
    hook.remove()
    (gradient,) = seen
    return gradient


def flat_weights(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


def assert_same_direction(actual, expected, tolerance=1e-4):
    """Compare two gradients by the size of their difference, which must not be vacuous."""
    assert expected.norm() > 0
    assert (actual - expected).norm() <= tolerance * expected.norm()


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def share_of_digits(completion, **row):
    """A dense reward that a random model can learn in a few steps."""
    return sum(character.isdigit() for character in completion) / 6


def without_times(metrics):
    return [{k: v for k, v in line.items() if not k.startswith("time/")} for line in metrics]
