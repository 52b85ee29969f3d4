#!/usr/bin/env bash
# Teaches a model to call a tool: SFT on traces in OpenAI's format, then GRPO with the tool running.
# Usage, from the repository's root: run.sh [MODEL [KEY=VALUE...]]. The overrides go to both runs.
set -euo pipefail
model=${1:-HuggingFaceTB/SmolLM2-135M-Instruct}

python examples/tools/warehouse.py runs/tools
thinkrl eval --config examples/tools/grpo.yaml --model "$model" --out runs/tools/before \
    rollout.temperature=0
thinkrl train --config examples/tools/sft.yaml "model.name=$model" "${@:2}"
thinkrl train --config examples/tools/grpo.yaml "${@:2}"
