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
  eval_rows: 48

rollout:
  prompts_per_step: 8
  samples_per_prompt: 1  # no group is needed, as every token gets its own signal
  max_new_tokens: 64

train:
  steps: 24
  warmup_steps: 3
  lr_schedule: linear
  output_dir: runs/distill
  save_every: 12
  eval_every: null
