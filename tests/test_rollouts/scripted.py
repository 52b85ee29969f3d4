"""A byte-level tokenizer with chat templates that know tools, and a sampler that recites."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from thinkrl.data.config import DataConfig
from thinkrl.data.records import Row, Trace
from thinkrl.rollouts.building import build_rollout
from thinkrl.rollouts.config import RolloutConfig

_TURNS = (
    "{% for m in messages %}<|start|>{{ m.role }}\n>CONTENT CALLS<|end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n>{% endif %}"
)
_TOOLS = "{% if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>{% endif %}"
_EACH_CALL = "{% for c in m.tool_calls or [] %}CALL{% endfor %}"
_JSON = "<tool_call>{{ c.function | tojson }}</tool_call>"
_XML = (
    "<call={{ c.function.name }}>{% for k, v in c.function.arguments.items() %}"
    "<arg={{ k }}>{{ v }}</arg>{% endfor %}</call>"
)


def _template(call=None, content="{{ m.content }}"):
    calls = _EACH_CALL.replace("CALL", call) if call else ""
    return (_TOOLS if call else "") + _TURNS.replace("CONTENT CALLS", content + calls)


TEMPLATES = {
    "json": _template(_JSON),
    "xml": _template(_XML),
    "no tools": _template(),
    "forgetful": _template(_JSON, "{{ m.content.split('</think>')[-1] }}"),
}
XML_RESPONSES = {
    "defaults": {"role": "assistant"},
    "start_anchor": "<|start|>assistant\n>",
    "fields": {
        "tool_calls": {
            "open_pattern": r"<call=(?P<name>\w+)>",
            "close": "</call>",
            "repeats": True,
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"<arg=(?P<key>\w+)>(?P<value>.*?)</arg>"},
            "transform": {
                "type": "function",
                "function": {"name": "{name}", "arguments": "{content}"},
            },
        },
        "content": {"close": "<|end|>", "content": "text"},
    },
}


def make_tokenizer(template="json"):
    """One token per byte, and one for "42", which can so be spelt in two ways."""
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "42"]
    backend = Tokenizer(models.BPE({s: i for i, s in enumerate(symbols)}, [("4", "2")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|start|>", "<|end|>", "<|eos|>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|eos|>", chat_template=TEMPLATES[template]
    )


class Reciter:
    """Says its lines in turn, one character to a token, and then ends the turn."""

    def __init__(self, tokenizer, lines):
        self.tokenizer, self.lines, self.said = tokenizer, iter(lines), []
        self.prompts = []

    def sample(self, requests):
        line = next(self.lines)
        spelt = [token for character in line for token in self.tokenizer.encode(character)]
        spelt.append(self.tokenizer.convert_tokens_to_ids("<|end|>"))
        return [self._trace(request, spelt) for request in requests]

    def _trace(self, request, spelt):
        prompt, tokens = request.prompt_ids, spelt[: request.params.max_new_tokens]
        self.said += tokens
        self.prompts.append(list(prompt))
        return Trace(
            (*prompt, *tokens),
            (False,) * len(prompt) + (True,) * len(tokens),
            (0.0,) * len(prompt) + tuple(-float(token) for token in tokens),
            policy_version=len(self.said),
            finish_reason="stop_token" if tokens == spelt else "length",
        )


def run_group(tokenizer, lines, environment="calculator", context=None, seeds=(0,), **settings):
    config = RolloutConfig.parse({"environment": environment, **settings})
    rollout = build_rollout(tokenizer, DataConfig(), config, context)
    sampler = Reciter(tokenizer, lines)
    task = rollout.renderer(Row({"prompt": "6*7?", "answer": "42"}, "row 1"))
    (group,) = rollout([task], sampler, config.params(), [seeds])
    return group, sampler
