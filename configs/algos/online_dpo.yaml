# Online DPO: the best and the worst of the model's own completions are a pair, on sums.
# Any key can be overridden on the command line: thinkrl train --config FILE train.steps=5

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct  # a Hub id or a folder

algorithm:
  name: online_dpo
  learning_rate: 8.0e-6  # large models and long runs need about 1.0e-6
  beta: 0.1  # higher stays closer to the starting model

data:
  train: builtin:arithmetic  # or a file, a folder or a Hub id
  eval_rows: 200

rewards:
  - {name: math, require_finished: true}

rollout:
  prompts_per_step: 8
  samples_per_prompt: 4
  max_new_tokens: 24

train:
  steps: 16
  lr_schedule: linear
  output_dir: runs/online_dpo
