# GRPO as in DeepSeekMath (arXiv 2402.03300).
# Not reproduced here: these are published settings, and no run of this size has been made with
# ThinkRL. The number of steps is a placeholder.
# It is laid out for 8 cards of 80 GB, and a vLLM server on further ones. To simulate that:
#   thinkrl plan --config grpo_paper.yaml --gpus 8 --gpu-memory 80

model: {name: deepseek-ai/deepseek-math-7b-instruct}
algorithm:
  name: grpo
  learning_rate: 1.0e-6
  kl_coef: 0.04
data: {train: math_prompts.jsonl}  # your own rows
rewards: [math]
rollout: {prompts_per_step: 16, samples_per_prompt: 64, max_new_tokens: 1024, sampler: vllm}
train:
  steps: 1000
  activation_checkpointing: true
  distributed: fsdp
  output_dir: runs/grpo_paper
