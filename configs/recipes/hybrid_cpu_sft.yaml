# The warm-up for hybrid_cpu.yaml: a tiny model in Qwen3.5's layer pattern, from random weights,
# starts to sort letters. It is stopped early on purpose, so that RL has something left to teach.

model:
  name: builtin:characters  # only a tokenizer
  from_scratch:
    model_type: qwen3_5_text
    num_hidden_layers: 4  # three of DeltaNet, then one of attention
    hidden_size: 64
    intermediate_size: 128
    num_attention_heads: 4
    num_key_value_heads: 4
    head_dim: 16
    linear_num_key_heads: 4
    linear_num_value_heads: 4
    linear_key_head_dim: 16
    linear_value_head_dim: 16
    initializer_range: 0.05

algorithm:
  name: sft
  learning_rate: 3.0e-3

data:
  train: {path: builtin:sorting, limit: 600}
  chat: false

train:
  steps: 100
  batch_size: 32
  warmup_steps: 10
  lr_schedule: linear
  output_dir: runs/hybrid_cpu_sft
