# VAPO: PPO with a pretrained critic and length-adaptive GAE, on sums.
# Any key can be overridden on the command line: thinkrl train --config FILE train.steps=5

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct  # a Hub id or a folder

algorithm:
  name: vapo
  learning_rate: 8.0e-6  # large models and long runs need about 1.0e-6
  critic_learning_rate: 2.0e-5
  critic_warmup_steps: 3  # the paper has 50
  gae_alpha: 1.0  # the paper's 0.05 is for completions of thousands of tokens
  nll_coef: 0.1  # also imitate the correct completions

data:
  train: builtin:arithmetic  # or a file, a folder or a Hub id
  eval_rows: 200

rewards:
  - {name: math, require_finished: true}

rollout:
  prompts_per_step: 8
  samples_per_prompt: 4
  max_new_tokens: 24

train:
  steps: 19
  lr_schedule: linear
  output_dir: runs/vapo
