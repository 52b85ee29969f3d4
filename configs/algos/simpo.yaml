# SimPO, with no reference model, on pairs of a right and a wrong sum.
# Any key can be overridden on the command line: thinkrl train --config FILE train.steps=5

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct  # a Hub id or a folder

algorithm:
  name: simpo
  learning_rate: 5.0e-6
  beta: 2.0
  margin: 1.0  # gamma in the paper

data:
  train: builtin:arithmetic_pairs  # rows with prompt, chosen and rejected
  eval_rows: 200

train:
  steps: 30
  batch_size: 16
  lr_schedule: linear
  output_dir: runs/simpo
