import pytest
import torch

from tests import tiny
from tests.test_reasoning.scripted import scorer_of
from tests.test_sampling.test_cache import count_tokens, make_model
from tests.test_sampling.test_local import make_sampler
from thinkrl.data.config import DataConfig
from thinkrl.data.prompts import PromptRenderer
from thinkrl.data.records import Row
from thinkrl.reasoning.batching import run_together
from thinkrl.reasoning.explorer import Explorer, SearchContext
from thinkrl.reasoning.problem import MathSteps
from thinkrl.registry import SEARCH_REGISTRY
from thinkrl.sampling import SamplingParams


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "lfm2"])
def test_a_deeper_level_of_a_search_computes_only_its_new_tokens(architecture):
    model, tokenizer = make_model(architecture), tiny.make_tokenizer()
    # Every fourth token or so ends a step.
    separator = tokenizer.convert_tokens_to_ids("\n")
    model.lm_head.register_forward_hook(
        lambda _, __, logits: logits.index_fill(-1, torch.tensor(separator), 3.5)
    )
    sampler, counts = make_sampler(model, stop_tokens=[]), count_tokens(model)
    renderer = PromptRenderer(tokenizer, DataConfig(), None, 400)
    context = SearchContext(MathSteps(), renderer, SamplingParams(max_new_tokens=400), "\n")
    explorer = Explorer(renderer(Row({"prompt": "1+1=" * 20}, "row 1")), context, 0, None)
    search = SEARCH_REGISTRY["beam"].parse({"width": 2, "max_steps": 5})

    run_together([search.run(explorer)], sampler, scorer_of(lambda steps: 0.5))

    nodes = list(explorer.root.walk())
    assert max(len(node.path) for node in nodes) == 5
    # Siblings that drew the same step are one node.
    assert sum(counts) < 1.2 * sum(len(node.token_ids) for node in nodes)
