# GRPO teaches a tiny hybrid of DeltaNet and attention to sort letters, in minutes on a laptop CPU.
# Run hybrid_cpu_sft.yaml first, in the same folder. Nothing is downloaded.

model:
  name: runs/hybrid_cpu_sft/model

algorithm:
  name: grpo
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
  output_dir: runs/hybrid_cpu
