# The warm-up for looped_cpu.yaml: a tiny looped model, from random weights, starts to sort letters.
# It has only 100 demonstrations, so RL on other prompts has more to teach. Nothing is downloaded.

model:
  name: builtin:characters  # only a tokenizer
  from_scratch:
    model_type: ouro
    total_ut_steps: 3  # the loops
    num_hidden_layers: 2
    hidden_size: 64
    intermediate_size: 128
    num_attention_heads: 4
    max_position_embeddings: 64
    rope_parameters: {rope_type: default, rope_theta: 100.0}  # for such short rows
    initializer_range: 0.05

algorithm:
  name: looped_sft  # trains every loop, and the exit gate
  learning_rate: 3.0e-3

data:
  train: {path: builtin:sorting, limit: 100}
  chat: false

train:
  steps: 150
  batch_size: 32
  warmup_steps: 10
  lr_schedule: linear
  output_dir: runs/looped_cpu_sft
