# GRPO on a LoRA adapter: the base model stays frozen, and is also the reference model.
# Any key can be overridden on the command line: thinkrl train --config FILE train.steps=5

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct  # a Hub id or a folder

algorithm:
  name: grpo
  learning_rate: 2.0e-4  # an adapter needs a far higher learning rate than full training
  kl_coef: 0.0  # above 0, only the adapter is copied for the reference model

data:
  train: builtin:arithmetic  # or a file, a folder or a Hub id
  eval_rows: 200

rewards:
  - {name: math, require_finished: true}

peft:
  method: lora  # or qlora, dora, adalora, ia3, prefix_tuning, p_tuning
  r: 16

rollout:
  prompts_per_step: 8
  samples_per_prompt: 4
  max_new_tokens: 24

train:
  steps: 16
  lr_schedule: linear
  output_dir: runs/grpo_lora
