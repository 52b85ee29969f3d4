# FSDP2: weights, gradients and the optimiser's state are sharded.
# torchrun --nproc_per_node 2 -m thinkrl train --config fsdp.yaml
# To use it with another algorithm, change what it extends.

extends: grpo

train:
  distributed: fsdp
  output_dir: runs/fsdp
