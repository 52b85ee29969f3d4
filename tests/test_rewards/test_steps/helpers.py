"""Rows, tasks and scorers for the tests of steps."""

from tests import tiny
from thinkrl.data.config import DataConfig
from thinkrl.data.examples import RENDERERS
from thinkrl.data.records import Row, Task
from thinkrl.rewards.steps.base import Solution
from thinkrl.rewards.steps.config import StepScorerConfig

TOKENIZER = tiny.make_tokenizer()


def render(columns, limit=100, **settings):
    renderer = RENDERERS["steps"](TOKENIZER, DataConfig(**settings), limit, keep_tail=True)
    return renderer(Row(columns, "row 1"))


def solution(prompt, *steps, start=0, **columns):
    """The task's own messages and tokens are the policy's, which no scorer should read."""
    messages = ({"role": "user", "content": "for the policy"},)
    return Solution(Task(Row({"prompt": prompt, **columns}, "row 1"), messages, (4,)), steps, start)


def build(name, **options):
    return StepScorerConfig.parse({"name": name, **options}).build()
