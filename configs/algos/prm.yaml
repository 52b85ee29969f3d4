# A process reward model, from solutions whose first wrong step is known.
# Any key can be overridden on the command line: thinkrl train --config FILE train.steps=5

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct  # a Hub id or a folder

algorithm:
  name: prm
  learning_rate: 1.0e-4
  labels: soft  # hard counts every label above 0 as 1

data:
  train: builtin:labelled_steps  # rows with prompt, steps, and labels or first_error
  eval_rows: 100

train:
  steps: 24
  batch_size: 8
  lr_schedule: linear
  output_dir: runs/prm
