#!/usr/bin/env bash
# The whole loop on a small model: label steps, train a PRM, search with it, train with it.
# Run it from the repository's root. Overrides for a smaller trial: MODEL, ROWS, PROBLEMS and STEPS.
set -euo pipefail

out=runs/reasoning
model=model.name=${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
rows=${ROWS:-64} problems=data.eval_rows=${PROBLEMS:-100}
prm="step_scorer={name: prm, model: $out/prm/model}"

label() { thinkrl label-steps --config configs/reasoning/cot.yaml "$model" labelling.rollouts=4 "$@"; }
label --out $out/steps.jsonl data.train.limit="$rows" labelling.solutions=4
label --out $out/omega.jsonl data.train.limit=$((rows / 4)) labelling.name=omega_prm \
    labelling.solutions=8 labelling.searches=4

thinkrl train --config configs/algos/prm.yaml "$model" data.train=$out/steps.jsonl \
    train.batch_size=8 train.steps="${STEPS:-48}" train.save_every=null train.output_dir=$out/prm

search() { thinkrl reason --config "configs/reasoning/$1.yaml" --out "$out/$2" "$model" "$problems" "${@:3}"; }
search cot greedy search.samples=1 rollout.temperature=0
search best_of_n best_of_n "$prm"  # It also reports the plain majority of the same samples.
search beam beam "$prm"
search mcts mcts "$prm"

thinkrl train --config examples/reasoning/step_rewards.yaml "$model" "$problems" train.steps="${STEPS:-8}"
