# The second stage of run.sh: the model's calls are now run.

model:
  name: runs/tools/sft/model

algorithm: {name: grpo, learning_rate: 5.0e-6, kl_coef: 0.0}

data:
  train: runs/tools/prompts.jsonl
  eval: runs/tools/held_out.jsonl

rewards:
  - {name: math, require_finished: true}
  - {name: examples/tools/warehouse.py:valid_call, weight: 0.5}

rollout:
  environment: {name: tools, tools: [examples/tools/warehouse.py:stock]}
  max_turns: 2
  max_new_tokens: 64
  prompts_per_step: 4
  samples_per_prompt: 8

train: {steps: 10, save_every: null, output_dir: runs/tools/grpo}
