# GRPO on Granite 4, with an adapter. It has not been run on this checkpoint.
# It fits a card of 16 GB. To simulate that:
#   thinkrl plan --config granite4.yaml --gpus 1 --gpu-memory 16

model:
  name: ibm-granite/granite-4.0-h-1b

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
  output_dir: runs/granite4
