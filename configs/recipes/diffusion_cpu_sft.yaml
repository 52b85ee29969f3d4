# A tiny Dream learns from random weights to copy one of two numbers. Then run diffusion_cpu.

model:
  name: builtin:characters  # only a tokenizer
  from_scratch:
    model_type: Dream
    hidden_size: 64
    intermediate_size: 128
    num_hidden_layers: 2
    num_attention_heads: 4
    num_key_value_heads: 4
    max_position_embeddings: 64
    initializer_range: 0.1
    rope_theta: 50.0  # short rows need a small RoPE base

algorithm:
  name: sft
  learning_rate: 3.0e-3
  adam_betas: [0.9, 0.98]
  masking: {weighting: uniform}

data:
  train: builtin:either_number
  chat: false

train:
  steps: 600
  batch_size: 32
  warmup_steps: 20
  lr_schedule: linear
  eval_every: 200
  save_every: null
  output_dir: runs/diffusion_cpu_sft
