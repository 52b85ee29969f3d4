# Dr. GRPO as in its paper (arXiv 2503.20783).
# Not reproduced here: these are published settings, and no run of this size has been made with
# ThinkRL. The prompts per step and the number of steps are placeholders.
# It is laid out for 8 cards of 80 GB, and a vLLM server on further ones. To simulate that:
#   thinkrl plan --config dr_grpo_paper.yaml --gpus 8 --gpu-memory 80

model: {name: Qwen/Qwen2.5-Math-7B}
algorithm:
  name: dr_grpo
  learning_rate: 1.0e-6
data: {train: math_prompts.jsonl}  # your own rows
rewards: [math]
rollout: {prompts_per_step: 128, samples_per_prompt: 8, max_new_tokens: 3000, sampler: vllm}
train:
  steps: 1000
  activation_checkpointing: true
  distributed: fsdp
  output_dir: runs/dr_grpo_paper
