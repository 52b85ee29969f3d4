# CISPO as in MiniMax-M1 (arXiv 2506.13585).
# Not reproduced here: these are published settings, and no run of this size has been made with
# ThinkRL. The sizes are DAPO's, and the number of steps a placeholder.
# It is laid out for 16 cards of 80 GB, and a vLLM server on further ones. To simulate that:
#   thinkrl plan --config cispo_paper.yaml --gpus 16 --gpu-memory 80

model: {name: Qwen/Qwen2.5-32B}
algorithm:
  name: cispo
  adam_betas: [0.9, 0.95]
  adam_eps: 1.0e-15
  minibatches: 16
data: {train: math_prompts.jsonl}  # your own rows
rewards: [math]
rollout: {prompts_per_step: 512, samples_per_prompt: 16, max_new_tokens: 20480, sampler: vllm}
train:
  steps: 150
  activation_checkpointing: true
  distributed: fsdp
  context_parallel: 2
  output_dir: runs/cispo_paper
