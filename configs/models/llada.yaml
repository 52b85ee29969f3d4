# diffu-GRPO on LLaDA, with an adapter. It has not been run on this checkpoint.
# It fits a card of 24 GB. To simulate that:
#   thinkrl plan --config llada.yaml --gpus 1 --gpu-memory 24

model:
  name: GSAI-ML/LLaDA-8B-Instruct
  diffusion: {estimator: one_step, prompt_mask_rate: 0.15}

algorithm:
  name: grpo
  learning_rate: 3.0e-6
  kl_coef: 0.04

peft: {method: lora, r: 64}

data:
  train: {path: openai/gsm8k, subset: main}

rewards: [math]

rollout:
  max_new_tokens: 256  # the canvas: the generation length
  denoising: {steps: 128, block_length: 32, order: confidence}

train:
  steps: 500
  max_tokens_per_microbatch: 8192
  activation_checkpointing: true
  output_dir: runs/llada
