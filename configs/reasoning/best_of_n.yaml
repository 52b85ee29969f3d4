# Best of N: whole solutions, weighted by their steps' scores.
# thinkrl reason --config best_of_n.yaml [--prompt "What is 3 + 14 + 9 + 7?"]

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: builtin:running_sums  # or name your problems with --data
  eval_rows: 20
  system_prompt: Add the numbers one at a time.
  examples:
    - prompt: What is 5 + 12 + 3 + 8?
      completion: "5 + 12 = 17\n17 + 3 = 20\n20 + 8 = 28"
    - prompt: What is 16 + 9 + 11 + 4?
      completion: "16 + 9 = 25\n25 + 11 = 36\n36 + 4 = 40"

rollout:
  max_new_tokens: 48
  temperature: 0.7
  step_separator: "\n"

step_scorer: equations  # checks each step's arithmetic; or {name: prm, model: runs/prm/model}

search:
  name: best_of_n
  samples: 4
  vote: prm_min_vote
  budget: 200  # generated tokens per problem
