# SimPO with settings from within its paper's ranges (arXiv 2405.14734).
# Not reproduced here: these are published settings, and no run of this size has been made with
# ThinkRL. The model and the sizes of a step and of the run are placeholders.
# It is laid out for 4 cards of 80 GB. To simulate that:
#   thinkrl plan --config simpo_paper.yaml --gpus 4 --gpu-memory 80

model: {name: Qwen/Qwen2.5-7B-Instruct}
algorithm:
  name: simpo
  learning_rate: 5.0e-7
  beta: 2.5
  margin: 1.0
data: {train: pairs.jsonl}  # your own rows
train:
  steps: 500
  batch_size: 128
  activation_checkpointing: true
  distributed: fsdp
  output_dir: runs/simpo_paper
