# After diffusion_sorting_sft, GRPO improves the sorting on prompts that have no demonstration.

extends: recipes/diffusion_cpu

model:
  name: runs/diffusion_sorting_sft/model

data:
  train: builtin:sorting

rollout:
  prompts_per_step: 16
  denoising: {steps: 3}

train:
  steps: 300
  eval_every: 100
  output_dir: runs/diffusion_sorting
