"""What `algorithm.name` and `algorithm.advantage` can choose."""

from thinkrl.registry.base import Registry

ALGORITHM_REGISTRY = Registry(
    "algorithm",
    {
        "cispo": "thinkrl.algorithms.cispo:CISPO",
        "dapo": "thinkrl.algorithms.dapo:DAPO",
        "distill": "thinkrl.algorithms.distill:Distill",
        "dpo": "thinkrl.algorithms.dpo:DPO",
        "dr_grpo": "thinkrl.algorithms.dr_grpo:DrGRPO",
        "grpo": "thinkrl.algorithms.grpo:GRPO",
        "gspo": "thinkrl.algorithms.gspo:GSPO",
        "ipo": "thinkrl.algorithms.ipo:IPO",
        "kto": "thinkrl.algorithms.kto:KTO",
        "looped_sft": "thinkrl.algorithms.looped_sft:LoopedSFT",
        "online_dpo": "thinkrl.algorithms.dpo:OnlineDPO",
        "orpo": "thinkrl.algorithms.orpo:ORPO",
        "ppo": "thinkrl.algorithms.ppo:PPO",
        "prm": "thinkrl.algorithms.prm:PRM",
        "reinforce": "thinkrl.algorithms.reinforce:Reinforce",
        "reinforce_pp": "thinkrl.algorithms.reinforce_pp:ReinforcePP",
        "reinforce_pp_baseline": "thinkrl.algorithms.reinforce_pp:ReinforcePPBaseline",
        "reward_model": "thinkrl.algorithms.reward_model:RewardModel",
        "rloo": "thinkrl.algorithms.rloo:RLOO",
        "rltt": "thinkrl.algorithms.rltt:RLTT",
        "sapo": "thinkrl.algorithms.sapo:SAPO",
        "sft": "thinkrl.algorithms.sft:SFT",
        "simpo": "thinkrl.algorithms.simpo:SimPO",
        "star": "thinkrl.algorithms.star:STaR",
        "vapo": "thinkrl.algorithms.vapo:VAPO",
    },
)
ADVANTAGE_REGISTRY = Registry(
    "advantage",
    {
        "gae": "thinkrl.algorithms.ppo:GAE",
        "group_mean": "thinkrl.algorithms.estimators.baselines:GroupMean",
        "leave_one_out": "thinkrl.algorithms.estimators.baselines:LeaveOneOut",
        "maxrl": "thinkrl.algorithms.estimators.baselines:MaxRL",
        "reward_to_go": "thinkrl.algorithms.estimators.baselines:RewardToGo",
        "running_mean": "thinkrl.algorithms.estimators.baselines:RunningMean",
        "siblings": "thinkrl.algorithms.estimators.siblings:Siblings",
    },
)
