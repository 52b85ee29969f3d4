# DeepSpeed ZeRO-2: gradients and the optimiser's state are sharded.
# torchrun --nproc_per_node 2 -m thinkrl train --config zero2.yaml
# To use it with another algorithm, change what it extends.

extends: grpo

train:
  distributed: deepspeed
  zero_stage: 2
  output_dir: runs/zero2
