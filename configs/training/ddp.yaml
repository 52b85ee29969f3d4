# DDP (data parallel): every process holds the whole model.
# torchrun --nproc_per_node 2 -m thinkrl train --config ddp.yaml
# To use it with another algorithm, change what it extends.

extends: grpo

train:
  distributed: ddp
  output_dir: runs/ddp
