# Supervised fine-tuning of GPT-2, on a CPU. It has no chat template, so prompts stay plain text.

extends: sft

model:
  name: openai-community/gpt2  # or gpt2-medium, gpt2-large, gpt2-xl

algorithm:
  learning_rate: 5.0e-5

train:
  output_dir: runs/gpt2
