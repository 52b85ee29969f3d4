# After diffusion_cpu_sft, the model mixes the digits of the two numbers. GRPO makes it keep to one.

model:
  name: runs/diffusion_cpu_sft/model
  diffusion: {estimator: trajectory}  # or one_step, coupled, elbo

algorithm:
  name: grpo
  learning_rate: 3.0e-4
  kl_coef: 0.0

data:
  train: builtin:either_number
  eval_rows: 500
  chat: false

rewards: [exact_match]

rollout:
  prompts_per_step: 8
  samples_per_prompt: 8
  max_new_tokens: 6  # the canvas: the generation length
  denoising: {steps: 2, order: confidence}

train:
  steps: 100
  lr_schedule: linear
  eval_every: 25
  save_every: null
  output_dir: runs/diffusion_cpu
