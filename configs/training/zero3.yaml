# DeepSpeed ZeRO-3: the weights are sharded too.
# torchrun --nproc_per_node 2 -m thinkrl train --config zero3.yaml
# To use it with another algorithm, change what it extends.

extends: grpo

train:
  distributed: deepspeed
  zero_stage: 3
  output_dir: runs/zero3
