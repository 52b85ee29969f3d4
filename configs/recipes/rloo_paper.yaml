# RLOO as in its paper (arXiv 2402.14740).
# Not reproduced here: these are published settings, and no run of this size has been made with
# ThinkRL. The model and the lengths are placeholders.
# It is laid out for 8 cards of 80 GB, and a vLLM server on further ones. To simulate that:
#   thinkrl plan --config rloo_paper.yaml --gpus 8 --gpu-memory 80

model: {name: Qwen/Qwen2.5-7B-Instruct}
algorithm:
  name: rloo
  learning_rate: 1.0e-6
  kl_coef: 0.03
data: {train: prompts.jsonl}  # your own rows
rewards: [{name: reward_model, model: runs/reward_model/model}]
rollout: {prompts_per_step: 128, samples_per_prompt: 4, max_new_tokens: 512, sampler: vllm}
train:
  steps: 500
  activation_checkpointing: true
  distributed: fsdp
  output_dir: runs/rloo_paper
