# DPO on pairs of a right and a wrong sum.
# Any key can be overridden on the command line: thinkrl train --config FILE train.steps=5

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct  # a Hub id or a folder

algorithm:
  name: dpo
  learning_rate: 5.0e-6
  beta: 0.1  # higher stays closer to the starting model
  label_smoothing: 0.0  # the share of pairs that you expect to be mislabelled

data:
  train: builtin:arithmetic_pairs  # rows with prompt, chosen and rejected
  eval_rows: 200

train:
  steps: 30
  batch_size: 16
  lr_schedule: linear
  output_dir: runs/dpo
