"""The rollouts that the `rollout` section can choose."""

from thinkrl.registry.base import Registry

ROLLOUT_REGISTRY = Registry(
    "rollout",
    {
        "agent": "thinkrl.rollouts.agents.rollout:AgentRollout",
        "multi_turn": "thinkrl.rollouts.multi_turn:MultiTurnRollout",
        "single_turn": "thinkrl.rollouts.base:SingleTurnRollout",
        "thinking_budget": "thinkrl.rollouts.thinking:BudgetedRollout",
        "tree": "thinkrl.rollouts.tree_rollout:TreeRollout",
    },
)
