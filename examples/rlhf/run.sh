#!/usr/bin/env bash
# The classic pipeline: SFT, a reward model, PPO against it, and an export.
# Usage: run.sh [MODEL [FOLDER [KEY=VALUE...]]]. The overrides go to all three runs.
set -euo pipefail
here=$(dirname "$0")
model=${1:-HuggingFaceTB/SmolLM2-135M-Instruct}
out=${2:-runs/rlhf}
overrides=("${@:3}")

train() {
    local stage=$1
    shift
    thinkrl train --config "$here/$stage.yaml" "train.output_dir=$out/$stage" "$@" \
        ${overrides[@]+"${overrides[@]}"}
}

train sft "model.name=$model"
train reward_model "model.name=$out/sft/model"
train ppo "model.name=$out/sft/model" \
    "rewards.0.model=$out/reward_model/model" "algorithm.critic_model=$out/reward_model/model"
thinkrl export "$out/ppo" --out "$out/final"
