# GSPO with the clip range and mini-batches of its paper (arXiv 2507.18071).
# Not reproduced here: these are published settings, and no run of this size has been made with
# ThinkRL. The sizes of a step and of the run are placeholders.
# It is laid out for 16 cards of 80 GB, and a vLLM server on further ones. To simulate that:
#   thinkrl plan --config gspo_paper.yaml --gpus 16 --gpu-memory 80

model: {name: Qwen/Qwen3-30B-A3B}
algorithm:
  name: gspo
  clip_low: 3.0e-4
  clip_high: 4.0e-4
  minibatches: 4
data: {train: math_prompts.jsonl}  # your own rows
rewards: [math]
rollout: {prompts_per_step: 128, samples_per_prompt: 8, max_new_tokens: 8192, sampler: vllm}
train:
  steps: 500
  activation_checkpointing: true
  distributed: fsdp
  expert_parallel: 8
  output_dir: runs/gspo_paper
