import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoConfig, AutoModel

from tests import tiny
from tests.test_models.test_diffusion.helpers import KINDS, MASK, byte_tokenizer, make_model
from thinkrl import InputError
from thinkrl.data.chat.format import ChatFormat
from thinkrl.data.chat.messages import Conversation
from thinkrl.models import DiffusionPolicy
from thinkrl.models.config import ModelConfig
from thinkrl.models.loading.source import ModelSource
from thinkrl.peft.adapters import load_base

WIDTH, HEADS, INNER, VOCAB, THETA = 16, 2, 24, tiny.VOCAB_SIZE, 500.0
PUBLIC_CONFIGS = {
    "Dream": {
        "architectures": ["DreamModel"],
        "auto_map": {"AutoConfig": "configuration_dream.DreamConfig", "AutoModel": "m.DreamModel"},
        "hidden_size": WIDTH,
        "intermediate_size": INNER,
        "num_hidden_layers": 2,
        "num_attention_heads": HEADS,
        "num_key_value_heads": HEADS,
        "rope_scaling": None,
        "sliding_window": None,
        "use_sliding_window": False,
        "use_mrope": False,
    },
    "llada": {
        "architectures": ["LLaDAModelLM"],
        "auto_map": {"AutoConfig": "c.LLaDAConfig", "AutoModelForCausalLM": "m.LLaDAModelLM"},
        "d_model": WIDTH,
        "mlp_hidden_size": INNER,
        "n_layers": 2,
        "n_heads": HEADS,
        "n_kv_heads": HEADS,
        "embedding_size": VOCAB,
        "max_sequence_length": 99,
        "weight_tying": False,
        "block_type": "llama",
        "block_group_size": 1,
        "init_device": "meta",
        "multi_query_attention": None,
        "precision": "amp_bf16",
    },
}
# The embedding, the last norm, the head, a block's prefix, and its tensors in the order of use.
PUBLIC_NAMES = {
    "Dream": (
        *("model.embed_tokens", "model.norm", "lm_head", "model.layers"),
        *("input_layernorm", *(f"self_attn.{name}_proj" for name in "qkvo")),
        *("post_attention_layernorm", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"),
    ),
    "llada": (
        *(f"model.transformer.{name}" for name in ("wte", "ln_f", "ff_out", "blocks")),
        *("attn_norm", "q_proj", "k_proj", "v_proj", "attn_out"),
        *("ff_norm", "ff_proj", "up_proj", "ff_out"),
    ),
}


def write_checkpoint(folder, kind, **changes):
    """Write files as the publishers do, without the code under test."""
    embedding, norm, head, prefix, *block = PUBLIC_NAMES[kind]
    shapes = {f"{embedding}.weight": (VOCAB, WIDTH), f"{head}.weight": (VOCAB, WIDTH)}
    shapes[f"{norm}.weight"] = (WIDTH,)
    sizes = [(WIDTH,), *[(WIDTH, WIDTH)] * 4, (WIDTH,), *[(INNER, WIDTH)] * 2, (WIDTH, INNER)]
    for layer in range(2):
        shapes |= {f"{prefix}.{layer}.{n}.weight": s for n, s in zip(block, sizes, strict=True)}
        shapes |= {f"{prefix}.{layer}.{n}.bias": (WIDTH,) for n in block[1:4] if kind == "Dream"}
    torch.manual_seed(0)
    tensors = {name: torch.randn(shape) * 0.4 for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors")
    shared = {"vocab_size": VOCAB, "mask_token_id": MASK, "rope_theta": THETA, "rms_norm_eps": 1e-5}
    config = {"model_type": kind, **PUBLIC_CONFIGS[kind], **shared, **changes}
    (folder / "config.json").write_text(json.dumps(config))
    if kind == "Dream":
        # transformers loads a temperature of 0, but refuses to save it.
        defaults = {"alg": "origin", "steps": 512, "temperature": 0.0, "mask_token_id": None}
        (folder / "generation_config.json").write_text(json.dumps(defaults))
    tiny.make_tokenizer().save_pretrained(folder)
    return tensors


def slow_logits(tensors, kind, tokens):
    embedding, last_norm, head, prefix, *block = PUBLIC_NAMES[kind]

    def linear(x, name):
        return x @ tensors[f"{name}.weight"].T + tensors.get(f"{name}.bias", 0)

    def norm(x, name):
        return x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt() * tensors[f"{name}.weight"]

    def rotated(x):
        half = x.shape[1] // 2
        angles = torch.arange(len(x))[:, None] * THETA ** (-torch.arange(half) / half)
        turned = torch.complex(x[:, :half], x[:, half:]) * torch.exp(1j * angles)
        return torch.cat([turned.real, turned.imag], dim=1)

    x = tensors[f"{embedding}.weight"][tokens]
    for layer in range(2):
        first, *qkv, out, second, gate, up, down = (f"{prefix}.{layer}.{name}" for name in block)
        heads = zip(*(linear(norm(x, first), name).chunk(HEADS, 1) for name in qkv), strict=True)
        scale = (WIDTH / HEADS) ** -0.5
        mixed = [(rotated(q) @ rotated(k).T * scale).softmax(1) @ v for q, k, v in heads]
        x = x + linear(torch.cat(mixed, dim=1), out)
        y = norm(x, second)
        x = x + linear(torch.nn.functional.silu(linear(y, gate)) * linear(y, up), down)
    return linear(norm(x, last_norm), head)


def load(folder):
    return ModelSource.open(ModelConfig(name=folder, device="cpu")).load(trainable=True)


@pytest.mark.parametrize("kind", KINDS)
def test_a_public_checkpoint_gives_the_logits_of_a_slow_loop_and_is_saved_alike(kind, tmp_path):
    tensors, tokens = write_checkpoint(tmp_path, kind), torch.tensor([5, 9, MASK, 30, MASK, 7])
    model, expected = load(tmp_path), slow_logits(tensors, kind, tokens)
    torch.testing.assert_close(model(tokens[None]).logits[0], expected, atol=1e-4, rtol=1e-4)
    model.save_pretrained(tmp_path / "saved")
    torch.testing.assert_close(load_file(tmp_path / "saved/model.safetensors"), tensors)
    saved = json.loads((tmp_path / "saved/config.json").read_text())
    public = {k: v for k, v in PUBLIC_CONFIGS[kind].items() if v is not None}
    # The code that it names is not saved with the model.
    del public["auto_map"]
    assert "auto_map" not in saved
    assert saved.items() >= (public | {"rope_theta": THETA}).items()
    assert ("hidden_size" in saved) == (kind == "Dream")
    eager = AutoModel.from_pretrained(tmp_path / "saved", attn_implementation="eager")
    torch.testing.assert_close(eager(tokens[None]).logits[0], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_padding_on_any_side_changes_no_logit(kind):
    model, tokens = make_model(kind), torch.tensor([5, MASK, 30, 7])
    real = torch.tensor([[1, 1, 1, 1, 0, 0], [0, 0, 1, 1, 1, 1], [1, 0, 1, 1, 0, 1]])
    padded = torch.full_like(real, 11).masked_scatter(real.bool(), tokens.repeat(3))
    logits = model(input_ids=padded, attention_mask=real).logits[real.bool()]
    torch.testing.assert_close(logits, model(tokens[None]).logits[0].repeat(3, 1))


def test_the_public_sizes_give_the_parameters_of_qwen_7b_and_llada_8b():
    dream = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28}
    dream |= {"num_attention_heads": 28, "num_key_value_heads": 4, "vocab_size": 152064}
    llada = {"d_model": 4096, "mlp_hidden_size": 12288, "n_layers": 32, "embedding_size": 126464}
    with torch.device("meta"):
        models = [
            AutoModel.from_config(AutoConfig.for_model(kind, **sizes))
            for kind, sizes in zip(KINDS, (dream, llada), strict=True)
        ]
    assert [model.num_parameters() for model in models] == [7_615_616_512, 8_015_581_184]


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("Dream", {"num_hidden_layers": 1}, r"model.layers.1\S+ is unexpected \(12 in all"),
        ("llada", {"n_layers": 3}, r"is missing \(9 in all"),
        ("llada", {"alibi": True}, "its alibi is True"),
        ("Dream", {"mask_token_id": None}, "needs a mask_token_id"),
    ],
)
def test_a_checkpoint_that_is_not_the_model_is_refused(kind, changes, message, tmp_path):
    write_checkpoint(tmp_path, kind, **changes)
    with pytest.raises(InputError, match=message):
        load(tmp_path)


def test_dreams_tokenizer_loads_without_its_code(tmp_path):
    write_checkpoint(tmp_path, "Dream")
    (tmp_path / "tokenizer.json").unlink()
    vocab = {token: i for i, token in enumerate([*sorted(ByteLevel.alphabet()), "hi", "12"])}
    (tmp_path / "vocab.json").write_text(json.dumps(vocab))
    (tmp_path / "merges.txt").write_text("#version: 0.2\nh i\n1 2\n")
    added = {"258": "<|endoftext|>", "259": "<|mask|>"}
    config = {
        "tokenizer_class": "DreamTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_dream.DreamTokenizer", None]},
        "added_tokens_decoder": {i: {"content": t, "special": True} for i, t in added.items()},
        "mask_token": "<|mask|>",
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    for _ in ("as published", "as saved"):
        tokenizer = ModelSource.open(ModelConfig(name=tmp_path)).tokenizer
        # Qwen2's rules never join digits.
        assert tokenizer.encode("hi12<|mask|>") == [vocab["hi"], vocab["1"], vocab["2"], 259]
        tokenizer.save_pretrained(tmp_path)
        assert "auto_map" not in json.loads((tmp_path / "tokenizer_config.json").read_text())


def test_an_answer_is_not_followed_by_the_turn_that_lladas_template_always_opens(tmp_path):
    write_checkpoint(tmp_path, "llada")
    byte_tokenizer().save_pretrained(tmp_path)
    opening = "<|start_header_id|>assistant\n\n"
    turns = "{% for m in messages %}<|start_header_id|>{{ m.role }}\n\n{{ m.content }}<|eot_id|>"
    template = turns + "{% endfor %}{{ '" + opening + "' }}"
    settings = ModelConfig(name=tmp_path, chat_template=template, special_tokens=["<|eot_id|>"])
    tokenizer = ModelSource.open(settings).tokenizer

    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]
    (trace,) = ChatFormat(tokenizer).traces(Conversation(chat), 1)

    assert tokenizer.decode(trace.completion_ids) == "Yes<|eot_id|>"
    assert tokenizer.decode(trace.token_ids).endswith(f"Hi<|eot_id|>{opening}Yes<|eot_id|>")


def test_the_embedding_of_eos_learns_although_eos_is_the_pad_token(tmp_path):
    write_checkpoint(tmp_path, "llada", pad_token_id=tiny.EOS, eos_token_id=tiny.EOS)
    model = load(tmp_path)
    model(torch.tensor([[5, MASK, tiny.EOS]])).logits[0, 1, 7].backward()
    assert model.get_input_embeddings().weight.grad[tiny.EOS].abs().max() > 0


@pytest.mark.parametrize("method", ["lora", "qlora"])
def test_the_rank_head_is_never_rounded(method, tmp_path):
    if method == "qlora":
        pytest.importorskip("bitsandbytes")
    saved, hidden = make_model(rank_margin=1e-4), torch.randn(5, 32)
    torch.nn.init.normal_(saved.rank_head.weight)
    saved.save_pretrained(tmp_path)
    tiny.make_tokenizer().save_pretrained(tmp_path)
    source = ModelSource.open(ModelConfig(name=tmp_path, device="cpu", dtype="bfloat16"))
    policy = DiffusionPolicy(load_base(source, "language", method, trainable=False))
    torch.testing.assert_close(policy.ranks(hidden), hidden @ saved.rank_head.weight[0])


def test_a_causal_models_generation_and_loss_are_refused():
    model, tokens = make_model(), torch.tensor([[5, 6]])
    with pytest.raises(InputError, match="cannot write from left to right"):
        model.generate(tokens)
    with pytest.raises(InputError, match="causal model's loss"):
        model(tokens, labels=tokens)
