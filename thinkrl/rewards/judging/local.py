"""A transformers model as the judge, with no server."""

import json
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from thinkrl.data.batch import Batch
from thinkrl.data.chat.format import ChatFormat
from thinkrl.data.chat.messages import Conversation
from thinkrl.data.records import Trace
from thinkrl.integration.chat.cache import ReplyCache
from thinkrl.integration.chat.replies import Usage, read_json
from thinkrl.models.config import ModelConfig
from thinkrl.models.loading.fingerprint import local_folder, weights_fingerprint
from thinkrl.models.loading.source import ModelSource
from thinkrl.models.policies.causal import CausalPolicy
from thinkrl.peft.adapters import load_for_inference, usable_length
from thinkrl.rewards.base import Failure, unless_failed
from thinkrl.rewards.judging.base import Form, Judge
from thinkrl.rewards.judging.prompts import escape_first
from thinkrl.sampling.local import LocalSampler
from thinkrl.sampling.sampler import Request, SamplingParams
from thinkrl.utils.errors import InputError
from thinkrl.utils.reasoning import opened_by
from thinkrl.utils.sequences import common_prefix_length
from thinkrl.utils.tokenizer import decode

Ids = tuple[int, ...]

_TOKENS_PER_PASS = 2048
_QUESTIONS_AT_A_TIME = 64


class LocalJudge(Judge):
    """Takes the likeliest of the allowed replies, and generates only where it must.

    Args:
        settings: The model. Its weights load at the first question that is not in the cache.
        max_new_tokens: The most tokens in a reply that it generates.
        cache: A folder that keeps replies.
    """

    def __init__(self, settings: ModelConfig, max_new_tokens: int, cache: Path | None) -> None:
        try:
            self._source = ModelSource.open(settings, key="the judge")
        except InputError as error:
            raise InputError(f"{error} If it is on a server, give its url.") from error
        if self._source.head_kind != "language":
            raise InputError(f"'{settings.name}' is a classifier. Use it as a reward_model.")
        self._tokenizer = tokenizer = self._source.tokenizer
        self._special = {
            i: t.content for i, t in tokenizer.added_tokens_decoder.items() if t.special
        }
        self._chat = ChatFormat(tokenizer)
        self._context = usable_length(self._source) or 2**31
        self._max_new_tokens = max_new_tokens
        self._cache = ReplyCache(cache)
        self.usage = Usage()

    def _replies(self, questions: Sequence[str], form: Form) -> dict[str, Any]:
        replies: dict[str, Any] = {}
        prompts: dict[str, Ids] = {}
        for question in questions:
            if (cached := self._cache.get(self._request(question, form))) is not None:
                self.usage.add_cached()
                replies[question] = cached
            elif isinstance(prompt := self._encode(question), Failure):
                replies[question] = prompt
            else:
                prompts[question] = prompt
        ask = self._choose if "enum" in form.schema else self._generate
        waiting = list(prompts)
        for start in range(0, len(waiting), _QUESTIONS_AT_A_TIME):
            part = waiting[start : start + _QUESTIONS_AT_A_TIME]
            for question, reply in zip(part, ask([prompts[q] for q in part], form), strict=True):
                if not isinstance(reply, Failure):
                    reply = self._cache.keep(self._request(question, form), reply)
                replies[question] = reply
        return replies

    @cached_property
    def _policy(self) -> CausalPolicy:
        return CausalPolicy(load_for_inference(self._source))

    @cached_property
    def _weights(self) -> list[str | None]:
        """What the cache knows the judge by, as other weights may come under the same name."""
        source = self._source
        find_base = partial(local_folder, source.location, source.settings.revision)
        if (base := weights_fingerprint(find_base())) is None:
            _ = self._policy  # This downloads them.
            base = weights_fingerprint(find_base())
        return [source.settings.name, base, weights_fingerprint(source.adapter_dir)]

    def _request(self, question: str, form: Form) -> tuple[Any, ...]:
        return self._weights, question, form.object_schema

    def _encode(self, question: str) -> Ids | Failure:
        for token in self._special.values():
            question = question.replace(token, escape_first(token))
        spelled = set(self._tokenizer.encode(question, add_special_tokens=False, verbose=False))
        if spelled & (self._special.keys() - {self._tokenizer.unk_token_id}):
            # A tokenizer that normalises its input can make a special token of other characters.
            return Failure("the text spells one of the judge's special tokens")
        messages = [{"role": "user", "content": question}]
        prompt = self._chat.prompt(Conversation(messages, options={"enable_thinking": False}))
        # Some templates open the reasoning whatever they are told, and the verdict is to follow it.
        closing = f"\n{marks.closing}\n\n" if (marks := opened_by(prompt.opening)) else ""
        return (*prompt.token_ids, *self._tokenizer.encode(closing, add_special_tokens=False))

    def _choose(self, prompts: Sequence[Ids], form: Form) -> list[Any]:
        options = [{form.field: value} for value in form.schema["enum"]]
        # Each reply runs to its closing brace, or 1 would also be credited with the start of 10.
        tails = [self._tokenizer.encode(json.dumps(o), add_special_tokens=False) for o in options]
        shared = min(common_prefix_length(tails[0], tail) for tail in tails)

        def choose(fitting: Sequence[Ids]) -> Iterator[Any]:
            traces = [
                Trace((*p, *tail), (False,) * (len(p) + shared) + (True,) * (len(tail) - shared))
                for p in fitting
                for tail in tails
            ]
            scores = self._policy.score_in_parts(Batch.from_traces(traces), _TOKENS_PER_PASS)
            totals = scores.logprobs.sum(1).view(len(fitting), len(tails))
            failure = Failure("the judge's log-probs are not finite")
            for prompt, row in zip(fitting, totals, strict=True):
                self.usage.add_call(len(prompt), 0)
                yield options[int(row.argmax())] if row.max().isfinite() else failure

        return unless_failed(choose, [self._fit(p, max(map(len, tails))) for p in prompts])

    def _generate(self, prompts: Sequence[Ids], form: Form) -> list[Any]:
        def generate(fitting: Sequence[Ids]) -> Iterator[Any]:
            limits = [min(self._max_new_tokens, self._context - len(prompt)) for prompt in fitting]
            params = [SamplingParams(max_new_tokens=limit, temperature=0) for limit in limits]
            requests = list(map(Request, fitting, params))
            sampler = LocalSampler(self._policy, self._tokenizer)
            with sampler.keeping_cache(is_reused=False):
                traces = sampler.sample(requests)
            for prompt, trace in zip(fitting, traces, strict=True):
                self.usage.add_call(len(prompt), len(trace.completion_ids))
                yield self._read(trace, form)

        return unless_failed(generate, [self._fit(prompt, 1) for prompt in prompts])

    def _read(self, trace: Trace, form: Form) -> Any:
        if trace.finish_reason == "length":
            return Failure(
                "the reply ran out of tokens. Raise max_new_tokens, or use a larger judge"
            )
        try:
            reply = read_json(decode(self._tokenizer, trace.completion_ids[:-1]))
            form.read(reply)
        except ValueError as error:
            return Failure(f"the reply is unreadable, as {error}")
        return reply

    def _fit(self, prompt: Ids, reply_length: int) -> Ids | Failure:
        if len(prompt) + reply_length <= self._context:
            return prompt
        return Failure(
            f"the question's {len(prompt)} tokens leave no room for a reply in the judge's "
            f"{self._context}"
        )
