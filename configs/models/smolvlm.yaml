# GRPO on SmolVLM, with an adapter on its language model. It needs the extra `vision`.
# configs/recipes/vision_cpu.yaml is the one for a CPU. See docs/vision.md.
# It fits a card of 16 GB, without the images' activations. To simulate that:
#   thinkrl plan --config smolvlm.yaml --gpus 1 --gpu-memory 16

model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct  # or SmolVLM-500M-Instruct
  vision:
    tower: frozen  # or trained
    image_options: {do_image_splitting: false}  # true shows fine detail, at up to 17 times the cost

algorithm:
  name: grpo
  learning_rate: 1.0e-4
  kl_coef: 0.0

peft: {method: lora, r: 16}

data:
  train: builtin:shapes  # or a file whose rows have `prompt`, `image` and `answer`

rewards: [math]

rollout:
  prompts_per_step: 16
  samples_per_prompt: 8
  max_new_tokens: 8

train:
  steps: 100
  lr_schedule: linear
  output_dir: runs/smolvlm
