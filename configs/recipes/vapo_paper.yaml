# VAPO as in its paper (arXiv 2504.05118).
# Not reproduced here: these are published settings, and no run of this size has been made with
# ThinkRL. The token limit is DAPO's, and the number of steps a placeholder.
# It is laid out for 32 cards of 80 GB, and a vLLM server on further ones. To simulate that:
#   thinkrl plan --config vapo_paper.yaml --gpus 32 --gpu-memory 80

model: {name: Qwen/Qwen2.5-32B}
algorithm:
  name: vapo
  learning_rate: 1.0e-6
  critic_learning_rate: 2.0e-6
  critic_warmup_steps: 50
  # critic_model: FOLDER  # the paper starts its critic from a reward model
  gae_alpha: 0.05
  nll_coef: 0.1
  minibatches: 16
data: {train: math_prompts.jsonl}  # your own rows
rewards: [math]
rollout: {prompts_per_step: 512, samples_per_prompt: 16, max_new_tokens: 20480, sampler: vllm}
train:
  steps: 350
  activation_checkpointing: true
  distributed: fsdp
  context_parallel: 4
  output_dir: runs/vapo_paper
