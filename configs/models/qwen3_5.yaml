# GRPO on Qwen3.5, with an adapter. It has not been run on this checkpoint.
# The rows are text, so the vision tower is left as it is.
# It fits a card of 16 GB. To simulate that:
#   thinkrl plan --config qwen3_5.yaml --gpus 1 --gpu-memory 16

model:
  name: Qwen/Qwen3.5-0.8B  # or Qwen/Qwen3.5-35B-A3B, a mixture of experts

algorithm:
  name: grpo
  learning_rate: 1.0e-5
  kl_coef: 0.0

peft: {method: lora, r: 16}

data:
  train: {path: openai/gsm8k, subset: main}
  chat_template_options: {enable_thinking: false}  # thinking needs thousands of new tokens

rewards: [math]

rollout: {prompts_per_step: 16, samples_per_prompt: 8, max_new_tokens: 512}

train:
  steps: 200
  output_dir: runs/qwen3_5
