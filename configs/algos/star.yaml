# STaR: the model imitates its own correct completions, with a hint where it finds none.
# Any key can be overridden on the command line: thinkrl train --config FILE train.steps=5

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct  # a Hub id or a folder

algorithm:
  name: star
  learning_rate: 1.0e-5
  hint: "(It is {answer}. Just write the sum.)"  # null for rejection sampling alone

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
  output_dir: runs/star
