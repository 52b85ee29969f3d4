"""Tiny vision-language models with their processors, and a reference from transformers alone."""

import io

import numpy as np
import torch
import transformers as hf
from PIL import Image

from tests import tiny

# As in LLaVA's own template, plain text in place of a list of parts renders as nothing.
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{% for part in m.content %}"
    "{% if part.type == 'image' %}MARKER{% elif part.type == 'text' %}{{ part.text }}{% endif %}"
    "{% endfor %}<end>{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)
_TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 4,
    "initializer_range": 0.2,
}
_SQUARE = {"height": 16, "width": 16}


def picture(seed, size=(20, 20)):
    pixels = np.random.default_rng(seed).integers(256, size=(size[1], size[0], 3), dtype=np.uint8)
    return Image.fromarray(pixels)


def png(seed, size=(20, 20)):
    file = io.BytesIO()
    picture(seed, size).save(file, "PNG")
    return file.getvalue()


def _text(tokenizer, model_type="llama"):
    return {
        "model_type": model_type,
        "vocab_size": len(tokenizer),
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "max_position_embeddings": 256,
        "initializer_range": 0.2,
        "bos_token_id": tiny.BOS,
        "eos_token_id": tiny.EOS,
        "pad_token_id": None,
    }


def _idefics3(tokenizer):
    """SmolVLM's architecture. An image is split into tiles, whose number depends on its shape."""
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    tokenizer.add_tokens(["<global-img>", *tiles], special_tokens=True)
    images = hf.Idefics3ImageProcessorPil(
        size={"longest_edge": 32}, max_image_size={"longest_edge": 16}
    )
    template = TEMPLATE.replace("MARKER", "<image>")
    processor = hf.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=template)
    config = hf.Idefics3Config(
        text_config=_text(tokenizer),
        vision_config=_TOWER,
        image_token_id=processor.image_token_id,
        pad_token_id=None,
    )
    return config, processor


def _llava(tokenizer):
    """An image is worth 16 placeholders."""
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    processor = hf.LlavaProcessor(
        hf.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=_SQUARE),
        tokenizer,
        patch_size=4,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=TEMPLATE.replace("MARKER", "<image>"),
    )
    config = hf.LlavaConfig(
        text_config=_text(tokenizer),
        vision_config={**_TOWER, "model_type": "clip_vision_model"},
        image_token_index=processor.image_token_id,
    )
    return config, processor


def _gemma3(tokenizer):
    """An image's tokens all see each other, and the checkpoint also loads as a text model."""
    names = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<soft>"}
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend_tokenizer,
        extra_special_tokens=names,
        **tokenizer.special_tokens_map,
    )
    processor = hf.Gemma3Processor(
        hf.Gemma3ImageProcessorPil(size=_SQUARE),
        tokenizer,
        image_seq_length=4,
        chat_template=TEMPLATE.replace("MARKER", "<boi>"),
    )
    config = hf.Gemma3Config(
        text_config=_text(tokenizer, "gemma3_text"),
        vision_config={**_TOWER, "vision_use_head": False},
        mm_tokens_per_image=4,
        boi_token_index=tokenizer.boi_token_id,
        eoi_token_index=tokenizer.eoi_token_id,
        image_token_index=tokenizer.image_token_id,
    )
    return config, processor


def save_model(folder, kind):
    """The chat template is the processor's alone, as in many public checkpoints."""
    make = {"idefics3": _idefics3, "llava": _llava, "gemma3": _gemma3}[kind]
    config, processor = make(tiny.make_tokenizer(chat_template=None))
    torch.manual_seed(0)
    model = hf.AutoModelForImageTextToText.from_config(config)
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and ("connector" in name or "projector" in name):
            torch.nn.init.normal_(weight, std=0.2)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def prompt_inputs(processor, text, pictures):
    """What transformers makes of a user's message that opens with its pictures."""
    parts = [*({"type": "image"} for _ in pictures), {"type": "text", "text": text}]
    chat = processor.apply_chat_template(
        [{"role": "user", "content": parts}], add_generation_prompt=True
    )
    images = {"images": [list(pictures)]} if pictures else {}
    return dict(processor(text=[chat], add_special_tokens=False, return_tensors="pt", **images))


def answer_logprobs(model, processor, text, pictures, answer_ids):
    """The log-probs `[len(answer_ids)]` of one answer, with no other row and no padding."""
    inputs, answer = prompt_inputs(processor, text, pictures), torch.tensor([answer_ids])
    added = {"input_ids": answer, "attention_mask": answer * 0 + 1, "token_type_ids": answer * 0}
    inputs |= {name: torch.cat([inputs[name], added[name]], 1) for name in added if name in inputs}
    logits = model(**inputs, use_cache=False).logits[0, -len(answer_ids) - 1 : -1]
    return logits.log_softmax(-1).gather(1, answer.T)[:, 0]
