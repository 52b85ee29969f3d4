# Structure-aware SFT for making programs faster. It needs the extra `tree-sitter`, and
# has not been run on this checkpoint. Rows hold a slow `baseline` and a fast `completion`.
# Run it once as it is, for the rank head alone, and then again to train everything:
#   model.name=runs/diffusion_code_head/model algorithm.masking.rank_head=joint
#   train.output_dir=runs/diffusion_code_sft
# That needs FSDP on 4 cards of 80 GB. To simulate it:
#   thinkrl plan --config diffusion_code_sft.yaml --gpus 4 --gpu-memory 80 train.distributed=fsdp

model:
  name: Dream-org/Dream-v0-Instruct-7B

algorithm:
  name: sft
  learning_rate: 1.0e-5
  masking:
    order: deepest_first
    ratios: [0.2, 0.5, 0.7, 0.75, 0.8, 0.85, 0.9, 1.0]
    weighting: uniform
    answer_length: 512
    tail_as_one: true
    language: python
    rank_head: alone

data:
  train: programs.jsonl
  prompt_template: "Rewrite this program to run faster.\n```python\n{baseline}\n```"

train:
  steps: 500
  batch_size: 16
  activation_checkpointing: true
  output_dir: runs/diffusion_code_head
