# A Bradley-Terry reward model, from pairs of a right and a wrong sum.
# Any key can be overridden on the command line: thinkrl train --config FILE train.steps=5

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct  # a Hub id or a folder

algorithm:
  name: reward_model
  learning_rate: 4.0e-5
  center_coef: 0.0  # 0.01 keeps the scores near 0 in a long run

data:
  train: builtin:arithmetic_pairs  # rows with prompt, chosen and rejected
  eval_rows: 200

train:
  steps: 24
  batch_size: 16
  lr_schedule: linear
  output_dir: runs/reward_model
