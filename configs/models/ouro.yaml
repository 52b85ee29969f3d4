# RLTT on Ouro, with the sizes of its paper (arXiv 2602.10520), which trained on MATH.
# It has not been run: the public checkpoints have never been loaded here.
# It fits a card of 48 GB. To simulate that:
#   thinkrl plan --config ouro.yaml --gpus 1 --gpu-memory 48

model:
  name: ByteDance/Ouro-1.4B-Thinking  # or Ouro-2.6B-Thinking, or either without the suffix
  looped: {depth: 4}

algorithm:
  name: rltt
  learning_rate: 1.0e-6
  max_grad_norm: 0.1

data:
  train: {path: openai/gsm8k, subset: main}
  chat_template_options: {enable_thinking: true}

rewards: [math]

rollout:
  prompts_per_step: 32
  samples_per_prompt: 8
  max_new_tokens: 2048
  temperature: 0.9
  max_concurrent: 16  # a KV cache for each loop: 1.5 GiB for each completion of 2,048 tokens

train:
  steps: 140
  activation_checkpointing: true
  output_dir: runs/ouro
