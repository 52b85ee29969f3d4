# From the repository's root: thinkrl train --config examples/own_algorithm/best_of_group.yaml
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
algorithm:
  name: examples/own_algorithm/best_of_group.py:BestOfGroup
  learning_rate: 8.0e-6
  min_reward: 0.0
data: {train: builtin:arithmetic}
rewards: [{name: math, require_finished: true}]
rollout: {prompts_per_step: 8, samples_per_prompt: 4, max_new_tokens: 24}
train: {steps: 16, output_dir: runs/best_of_group}
