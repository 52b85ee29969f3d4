# Stage 1: imitate the chosen completions.
extends: sft
train: {steps: 8, output_dir: runs/rlhf/sft}
