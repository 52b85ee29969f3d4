# GRPO teaches a small model to add two numbers, in minutes on a laptop CPU.
# Any key can be overridden on the command line: thinkrl train --config FILE train.steps=5

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct  # a Hub id or a folder

algorithm:
  name: grpo
  learning_rate: 8.0e-6  # large models and long runs need about 1.0e-6
  kl_coef: 0.0  # above 0, a frozen copy of the model is kept as the reference model

data:
  train: builtin:arithmetic  # or a file, a folder or a Hub id
  eval: auto  # the built-in task's eval split, or rows held out of your own data
  eval_rows: 200

rewards:
  - {name: math, require_finished: true}
  # - {name: my_rewards.py:brevity, weight: 0.1}

rollout:
  prompts_per_step: 8
  samples_per_prompt: 4
  max_new_tokens: 24
  temperature: 1.0

train:
  steps: 16
  lr_schedule: linear
  seed: 0
  output_dir: runs/grpo
  save_every: 8
  eval_every: 8
