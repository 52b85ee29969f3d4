# GRPO on Gemma 3, with an adapter. It has not been run on this checkpoint.
# The rows are text, so the vision tower is left as it is.
# It fits a card of 16 GB. To simulate that:
#   thinkrl plan --config gemma3.yaml --gpus 1 --gpu-memory 16

model:
  name: google/gemma-3-4b-it  # gated: accept its licence, then run hf auth login

algorithm:
  name: grpo
  learning_rate: 1.0e-5
  kl_coef: 0.0

peft: {method: lora, r: 16}

data:
  train: {path: openai/gsm8k, subset: main}

rewards: [math]

rollout: {prompts_per_step: 16, samples_per_prompt: 8, max_new_tokens: 512}

train:
  steps: 200
  output_dir: runs/gemma3
