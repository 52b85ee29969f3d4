# GRPO on Qwen, with an adapter. It has not been run on this checkpoint.
# It fits a card of 16 GB. To simulate that:
#   thinkrl plan --config qwen.yaml --gpus 1 --gpu-memory 16

model:
  name: Qwen/Qwen3-0.6B  # or Qwen/Qwen2.5-0.5B-Instruct, without chat_template_options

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
  output_dir: runs/qwen
