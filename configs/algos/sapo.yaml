# SAPO: GRPO with a smooth gate in place of the clip, on sums.
# Any key can be overridden on the command line: thinkrl train --config FILE train.steps=5

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct  # a Hub id or a folder

algorithm:
  name: sapo
  learning_rate: 8.0e-6  # large models and long runs need about 1.0e-6
  minibatches: 2  # the gate acts only from the second update on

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
  output_dir: runs/sapo
