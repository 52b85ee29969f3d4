# ORPO with its paper's lambda for Mistral (arXiv 2403.07691).
# Not reproduced here: these are published settings, and no run of this size has been made with
# ThinkRL. The sizes of a step and of the run are placeholders.
# It is laid out for 4 cards of 80 GB. To simulate that:
#   thinkrl plan --config orpo_paper.yaml --gpus 4 --gpu-memory 80

model: {name: mistralai/Mistral-7B-v0.1}
algorithm:
  name: orpo
  odds_coef: 0.1
data: {train: pairs.jsonl}  # your own rows
train:
  steps: 500
  batch_size: 64
  activation_checkpointing: true
  distributed: fsdp
  output_dir: runs/orpo_paper
