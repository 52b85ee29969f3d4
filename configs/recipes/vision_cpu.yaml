# SmolVLM learns by GRPO to count the shapes of one colour. It runs on a CPU.
# Needs the extra `vision`. See docs/vision.md.

model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  vision:
    image_options: {do_image_splitting: false}  # one tile for a picture, in place of 17

algorithm:
  name: grpo
  learning_rate: 1.0e-4  # at 5.0e-4, groups can agree on one answer within 3 steps, and learning stops
  kl_coef: 0.0

data:
  train: {path: "builtin:shapes", limit: 128}  # 64 pictures: the tower is most of the cost
  eval_rows: 100

rewards:
  - {name: math}

peft:
  method: lora
  r: 16

rollout:
  prompts_per_step: 8
  samples_per_prompt: 8
  max_new_tokens: 6

train:
  steps: 32
  eval_every: 32
  lr_schedule: linear
  output_dir: runs/vision_cpu
