# GRPO on gpt-oss, with an adapter. It has not been run on this checkpoint.
# Its MXFP4 experts are dequantised as they load, so the base takes 42 GB in bfloat16.
# It fits a card of 80 GB. To simulate that:
#   thinkrl plan --config gpt_oss.yaml --gpus 1 --gpu-memory 80

model:
  name: openai/gpt-oss-20b

algorithm:
  name: grpo
  learning_rate: 1.0e-5
  kl_coef: 0.0

peft: {method: lora, r: 16}

data:
  train: {path: openai/gsm8k, subset: main}
  chat_template_options: {reasoning_effort: low}  # it always reasons before it replies

rewards: [math]

rollout: {prompts_per_step: 16, samples_per_prompt: 8, max_new_tokens: 1024}

train:
  steps: 200
  output_dir: runs/gpt_oss
