# Coupled-GRPO on Dream, with an adapter. It has not been run on this checkpoint.
# It fits a card of 24 GB. To simulate that:
#   thinkrl plan --config dream.yaml --gpus 1 --gpu-memory 24

model:
  name: Dream-org/Dream-v0-Instruct-7B  # or apple/DiffuCoder-7B-Instruct
  diffusion: {estimator: coupled}

algorithm:
  name: grpo
  learning_rate: 3.0e-6
  advantage: leave_one_out
  kl_coef: 0.0

peft: {method: lora, r: 64}

data:
  train: {path: openai/gsm8k, subset: main}

rewards: [math]

rollout:
  max_new_tokens: 256  # the canvas: the generation length
  denoising: {steps: 128, order: entropy}

train:
  steps: 500
  max_tokens_per_microbatch: 8192
  activation_checkpointing: true
  output_dir: runs/dream
