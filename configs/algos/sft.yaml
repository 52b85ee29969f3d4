# Supervised fine-tuning on worked sums.
# Any key can be overridden on the command line: thinkrl train --config FILE train.steps=5

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct  # a Hub id or a folder

algorithm:
  name: sft
  learning_rate: 2.0e-5

data:
  train: builtin:arithmetic_pairs  # messages, prompt and completion, text, or chosen
  eval_rows: 200

train:
  steps: 30
  batch_size: 16
  lr_schedule: linear
  output_dir: runs/sft
