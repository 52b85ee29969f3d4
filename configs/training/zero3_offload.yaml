# DeepSpeed ZeRO-3, with the optimiser in the host's memory.
# torchrun --nproc_per_node 2 -m thinkrl train --config zero3_offload.yaml
# To use it with another algorithm, change what it extends.

extends: grpo

train:
  distributed: deepspeed
  deepspeed_config:  # or the path of a JSON file
    zero_optimization:
      stage: 3
      offload_optimizer: {device: cpu}
  activation_checkpointing: true
  output_dir: runs/zero3_offload
