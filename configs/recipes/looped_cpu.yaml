# RLTT teaches a tiny looped model to sort letters, in minutes on a laptop CPU.
# Run looped_cpu_sft.yaml first, in the same folder. Then: thinkrl eval --config RUN --depths all

model:
  name: runs/looped_cpu_sft/model

algorithm:
  name: rltt  # or grpo, or cispo
  learning_rate: 3.0e-4
  kl_coef: 0.0

data:
  train: builtin:sorting
  chat: false

rewards: [exact_match]

rollout:
  prompts_per_step: 32
  samples_per_prompt: 4
  max_new_tokens: 8
  max_concurrent: 128

train:
  steps: 300
  lr_schedule: linear
  output_dir: runs/looped_cpu
