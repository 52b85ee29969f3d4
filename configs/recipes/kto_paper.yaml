# KTO as in its paper (arXiv 2402.01306).
# Not reproduced here: these are published settings, and no run of this size has been made with
# ThinkRL. The model and the sizes of a step and of the run are placeholders.
# It is laid out for 4 cards of 80 GB. To simulate that:
#   thinkrl plan --config kto_paper.yaml --gpus 4 --gpu-memory 80

model: {name: Qwen/Qwen2.5-7B-Instruct}
algorithm:
  name: kto
  learning_rate: 5.0e-6
  beta: 0.1
data: {train: labelled.jsonl}  # your own rows
train:
  steps: 500
  batch_size: 32
  activation_checkpointing: true
  distributed: fsdp
  output_dir: runs/kto_paper
