# On-policy distillation: a 360M model corrects every token that a 135M one writes on GSM8K.
# Any key can be overridden on the command line: thinkrl train --config FILE train.steps=5

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct  # a Hub id or a folder

teacher:
  name: HuggingFaceTB/SmolLM2-360M-Instruct  # it must have the student's tokenizer

algorithm:
  name: distill
  learning_rate: 5.0e-5  # large models and long runs need about 1.0e-6
  divergence: reverse_kl  # or forward_kl, or jsd

data:
  train: {path: openai/gsm8k, subset: main}  # only the questions are read
  eval_rows: 100

rollout:
  prompts_per_step: 8
  samples_per_prompt: 2
  max_new_tokens: 96

train:
  steps: 40
  warmup_steps: 3
  lr_schedule: linear
  output_dir: runs/distill
  save_every: 20
  eval_every: null
