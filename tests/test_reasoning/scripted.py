"""A model whose next step is a known function of the steps so far."""

import itertools
import random
from collections import defaultdict

from tests.test_rollouts.scripted import make_tokenizer
from thinkrl.data.config import DataConfig
from thinkrl.data.prompts import PromptRenderer
from thinkrl.data.records import Row
from thinkrl.reasoning.explorer import Explorer, SearchContext
from thinkrl.reasoning.problem import MathSteps
from thinkrl.rewards.steps.config import StepScorerConfig
from thinkrl.sampling import SamplingParams
from thinkrl.sampling.token_sampler import SequenceState

TOKENIZER = make_tokenizer()
RENDERER = PromptRenderer(TOKENIZER, DataConfig(), None, 1)
END = "<|end|>"


class ScriptedSampler:
    """`options(question, steps)` lists next lines. They are taken in turn, or else by the seed."""

    def __init__(self, options, *, in_turn=True):
        self.options, self.in_turn = options, in_turn
        self.turns = defaultdict(itertools.count)
        self.calls, self.num_tokens = [], 0

    def sample(self, requests):
        self.calls.append(requests)
        return [self._continue(request) for request in requests]

    def _continue(self, request):
        draft = SequenceState(request, TOKENIZER.encode(END), TOKENIZER.decode)
        rng = random.Random(request.seed)
        while not draft.finish_reason:
            text = TOKENIZER.decode([*request.prompt_ids, *draft.tokens])
            question, _, written = text.rpartition("user\n>")[2].partition(
                f"{END}\n<|start|>assistant\n>"
            )
            options = self.options(question, written.split("\n")[:-1])
            index = next(self.turns[text]) if self.in_turn else rng.randrange(len(options))
            for token in TOKENIZER.encode(options[index % len(options)]):
                if not draft.finish_reason:
                    draft.append(token, -1.0)
        self.num_tokens += len(draft.tokens)
        return draft.to_trace(0)


def explorer_of(problem=None, budget=None, seed=0, max_new_tokens=400, **columns):
    params = SamplingParams(max_new_tokens=max_new_tokens)
    context = SearchContext(problem or MathSteps(), RENDERER, params, "\n")
    return Explorer(RENDERER(Row({"prompt": "q", **columns}, "row 1")), context, seed, budget)


def scorer_of(function):
    return StepScorerConfig(name=function).build()
