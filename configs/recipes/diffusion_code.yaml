# TraceRL with depth-guided decoding, after diffusion_code_sft. It has not been run at this size.
# Rows hold a slow `baseline` and its `tests`. It needs FSDP on 4 cards of 80 GB. To simulate that:
#   thinkrl plan --config diffusion_code.yaml --gpus 4 --gpu-memory 80 train.distributed=fsdp

model:
  name: runs/diffusion_code_sft/model
  diffusion: {estimator: trajectory, merged_steps: 8}

algorithm:
  name: grpo
  learning_rate: 1.0e-6
  kl_coef: 0.0
  aggregation: sequence_mean

data:
  train: programs.jsonl
  prompt_template: "Rewrite this program to run faster.\n```python\n{baseline}\n```"

rewards:  # 0.1 if it compiles, 0.2 if it is correct, and then its speed-up
  - {name: code, weight: 0.2}
  - {name: speedup, compile_bonus: 0.1}

rollout:
  max_new_tokens: 512
  denoising: {steps: 128, guide: rank_head}  # or parser

train:
  steps: 200
  activation_checkpointing: true
  output_dir: runs/diffusion_code
