"""A tokenizer of bytes for any chat template, and rows rendered with it."""

import re
from itertools import groupby

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from thinkrl.data.config import DataConfig
from thinkrl.data.examples import RENDERERS
from thinkrl.data.prompts import PromptRenderer
from thinkrl.data.readers.layouts import standardised
from thinkrl.data.records import Row

PLAIN = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
CALLING = "{% if tools %}<system>{{ tools | tojson }}<end>{% endif %}" + PLAIN.replace(
    "<end>",
    "{% for c in m.tool_calls or [] %}RUN {{ c.function.name }} "
    "{{ c.function.arguments | tojson }}{% endfor %}<end>",
)
TAGS = ("<end>", "<system>", "<user>", "<assistant>", "<tool>", "<think>", "</think>")
_PARAMETERS = {
    "city": {"type": "string", "description": "Its name."},
    "days": {"type": "integer", "description": "How many."},
    "hours": {"type": "array", "items": {"type": "string"}, "description": "Which."},
}
TOOL = {
    "type": "function",
    "function": {
        "name": "forecast",
        "description": "The weather to come.",
        "parameters": {"type": "object", "properties": _PARAMETERS, "required": ["city"]},
    },
}


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(arguments, **more):
    return {**more, "type": "function", "function": {"name": "forecast", "arguments": arguments}}


def make_tokenizer(template=PLAIN, tags=TAGS, eos="<end>", **options):
    """Two newlines are one token, so that a prompt's end can merge with what follows it."""
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "\u010a\u010a"]
    backend = Tokenizer(models.BPE({s: i for i, s in enumerate(symbols)}, [("\u010a", "\u010a")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(list(tags))
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=eos, chat_template=template, **options
    )


def example(tokenizer, row, kind="demonstrations", stop=(), **settings):
    stop_tokens = tokenizer.convert_tokens_to_ids(list(stop))
    renderer = RENDERERS[kind](tokenizer, DataConfig(**settings), 10**5, stop_tokens=stop_tokens)
    return renderer(standardised(Row(row, "row 1")))


def shown(tokenizer, trace):
    """The text, with the trained parts in braces."""
    runs = groupby(zip(trace.loss_mask, trace.token_ids, strict=True), lambda pair: pair[0])
    texts = ((own, tokenizer.decode([token for _, token in run])) for own, run in runs)
    return "".join(f"{{{{{text}}}}}" if own else text for own, text in texts)


def trained(row, template=PLAIN, kind="demonstrations", tags=TAGS, **settings):
    tokenizer = make_tokenizer(template, tags)
    return [shown(tokenizer, trace) for trace in example(tokenizer, row, kind, **settings).traces]


def task_of(tokenizer, row, **settings):
    renderer = PromptRenderer(tokenizer, DataConfig(**settings), None, 1)
    return renderer(standardised(Row(row, "row 1")))


def asked(row, template=PLAIN, **settings):
    tokenizer = make_tokenizer(template)
    return tokenizer.decode(task_of(tokenizer, row, **settings).prompt_ids)


def tags_in(template):
    """What the real tokenizer is likely to have as tokens of their own."""
    bars = "|\N{FULLWIDTH VERTICAL LINE}"
    names = "think|tool_call|tool_response|assistant|(?:start|end)_of_[a-z]+"
    pattern = rf"<[{bars}][^<>\s'\"{{}}]+>|<\w+\|>|</?(?:{names})>|\[/?[A-Z_]{{4,}}\]"
    return sorted(set(re.findall(pattern, template)))
