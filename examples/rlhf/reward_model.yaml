# Stage 2: from the SFT model, learn to tell correct completions from wrong ones.
extends: reward_model
model: {name: runs/rlhf/sft/model}
train: {output_dir: runs/rlhf/reward_model}
