# KTO on sums that are marked right or wrong.
# Any key can be overridden on the command line: thinkrl train --config FILE train.steps=5

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct  # a Hub id or a folder

algorithm:
  name: kto
  learning_rate: 5.0e-6
  beta: 0.1
  desirable_weight: 1.0  # raise it if good completions are the rarer class

data:
  train: builtin:arithmetic_pairs  # pairs, or rows with prompt, completion and label
  eval_rows: 200

train:
  steps: 30
  batch_size: 16
  lr_schedule: linear
  output_dir: runs/kto
