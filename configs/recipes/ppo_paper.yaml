# PPO with InstructGPT's settings (arXiv 2203.02155).
# Not reproduced here: these are published settings, and no run of this size has been made with
# ThinkRL. Its models are not public, so the model and the lengths are placeholders.
# It is laid out for 8 cards of 80 GB, and a vLLM server on further ones. To simulate that:
#   thinkrl plan --config ppo_paper.yaml --gpus 8 --gpu-memory 80

model: {name: Qwen/Qwen2.5-7B-Instruct}
algorithm:
  name: ppo
  kl_coef: 0.02
  minibatches: 8
  critic_model: runs/reward_model/model
data: {train: prompts.jsonl}  # your own rows
rewards: [{name: reward_model, model: runs/reward_model/model}]
rollout: {prompts_per_step: 512, samples_per_prompt: 1, max_new_tokens: 1024, sampler: vllm}
train:
  steps: 500
  activation_checkpointing: true
  distributed: fsdp
  output_dir: runs/ppo_paper
