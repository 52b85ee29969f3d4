# A tiny Dream starts to sort letters, from random weights and a few demonstrations.
# Then run diffusion_sorting.

extends: recipes/diffusion_cpu_sft

data:
  train: {path: builtin:sorting, limit: 150}

train:
  steps: 400
  output_dir: runs/diffusion_sorting_sft
