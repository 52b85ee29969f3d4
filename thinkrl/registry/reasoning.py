"""The searches, problems and labellers that a reasoning config can name."""

from thinkrl.registry.base import Registry

SEARCH_REGISTRY = Registry(
    "search",
    {
        "beam": "thinkrl.reasoning.beam:BeamSearch",
        "best_of_n": "thinkrl.reasoning.search:BestOfN",
        "cot": "thinkrl.reasoning.search:ChainOfThought",
        "mcts": "thinkrl.reasoning.mcts:MCTS",
        "tot": "thinkrl.reasoning.thoughts:TreeOfThoughts",
    },
    plural="searches",
)
PROBLEM_REGISTRY = Registry(
    "problem",
    {
        "game24": "thinkrl.reasoning.game24:Game24",
        "math": "thinkrl.reasoning.problem:MathSteps",
    },
)
LABELLER_REGISTRY = Registry(
    "labeller",
    {
        "monte_carlo": "thinkrl.reasoning.labelling:MonteCarloLabeller",
        "omega_prm": "thinkrl.reasoning.labelling:OmegaPRMLabeller",
    },
)
