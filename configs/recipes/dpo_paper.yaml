# DPO as in its paper (arXiv 2305.18290), but with AdamW for RMSprop.
# Not reproduced here: these are published settings, and no run of this size has been made with
# ThinkRL. The model and the number of steps are placeholders.
# It is laid out for 4 cards of 80 GB. To simulate that:
#   thinkrl plan --config dpo_paper.yaml --gpus 4 --gpu-memory 80

model: {name: Qwen/Qwen2.5-7B-Instruct}
algorithm:
  name: dpo
  learning_rate: 1.0e-6
  beta: 0.1
data: {train: pairs.jsonl}  # your own rows
train:
  steps: 2500
  batch_size: 64
  warmup_steps: 150
  activation_checkpointing: true
  distributed: fsdp
  output_dir: runs/dpo_paper
