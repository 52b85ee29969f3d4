# DAPO as in its paper (arXiv 2503.14476).
# Not reproduced here: these are published settings, and no run of this size has been made with
# ThinkRL. The number of steps is a placeholder.
# It is laid out for 16 cards of 80 GB, and a vLLM server on further ones. To simulate that:
#   thinkrl plan --config dapo_paper.yaml --gpus 16 --gpu-memory 80

model: {name: Qwen/Qwen2.5-32B}
algorithm:
  name: dapo
  learning_rate: 1.0e-6
  clip_high: 0.28
  minibatches: 16
  overlong_buffer: 0.2  # 4,096 tokens
data: {train: math_prompts.jsonl}  # your own rows
rewards: [{name: math, weight: 2.0}]  # the same spread as the paper's +1 and -1
rollout: {prompts_per_step: 512, samples_per_prompt: 16, max_new_tokens: 20480, sampler: vllm}
train:
  steps: 300
  warmup_steps: 20
  activation_checkpointing: true
  distributed: fsdp
  context_parallel: 2
  output_dir: runs/dapo_paper
