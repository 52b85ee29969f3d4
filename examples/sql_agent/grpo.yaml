# Trains the agent in agent.py. It needs `pip install openai`. From the repository's root:
#   python examples/sql_agent/company.py runs/sql_data
#   thinkrl train --config examples/sql_agent/grpo.yaml

model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}

algorithm: {name: grpo, learning_rate: 1.5e-5, kl_coef: 0.0}

data:
  train: runs/sql_data/train.jsonl
  eval: runs/sql_data/held_out.jsonl

rewards: [environment]  # the number that the agent returns

rollout:
  agent: examples/sql_agent/agent.py:answer
  max_new_tokens: 96  # for all of an episode's calls together
  prompts_per_step: 6
  samples_per_prompt: 8

train: {steps: 20, lr_schedule: linear, save_every: null, output_dir: runs/sql_agent}
