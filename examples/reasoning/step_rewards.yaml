# GRPO on running sums, with a PRM's score of each step beside the outcome.

extends: reasoning/cot  # the model, the problems and the few-shot examples
search: null

algorithm:
  name: grpo
  learning_rate: 8.0e-6
  step_reward_coef: 0.3
  step_credit: step

data: {eval_rows: 100}
rewards: [{name: math, require_finished: true}]
step_scorer: {name: prm, model: runs/reasoning/prm/model}
rollout: {prompts_per_step: 8, samples_per_prompt: 4}
train: {steps: 8, lr_schedule: linear, save_every: null, output_dir: runs/reasoning/grpo}
