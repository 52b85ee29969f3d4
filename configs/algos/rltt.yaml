# RLTT: every loop of a looped model gets credit for a completion.
# Its tiny model is made in seconds by: thinkrl init recipes/looped_cpu_sft, then thinkrl train
# --config looped_cpu_sft.yaml. For a public checkpoint, start from: thinkrl init models/ouro
# Any key can be overridden on the command line: thinkrl train --config FILE train.steps=5

model:
  name: runs/looped_cpu_sft/model  # a looped model's Hub id or folder

algorithm:
  name: rltt
  learning_rate: 3.0e-4  # large models and long runs need about 1.0e-6
  loop_weights: exit  # or uniform, progressive, learned, or a number for each loop
  kl_coef: 0.0  # the paper has 0.001

data:
  train: builtin:sorting  # or a file, a folder or a Hub id
  chat: false

rewards: [exact_match]

rollout:
  prompts_per_step: 32
  samples_per_prompt: 4
  max_new_tokens: 8

train:
  steps: 150
  lr_schedule: linear
  output_dir: runs/rltt
