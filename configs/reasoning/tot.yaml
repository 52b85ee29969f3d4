# Tree of Thoughts on the Game of 24. A model this small seldom makes a legal move: try a larger one.
# thinkrl reason --config tot.yaml [--prompt "4 9 10 13"]

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: builtin:game24
  eval_rows: 4

problem: game24

rollout:
  max_new_tokens: 64
  temperature: 0.7
  step_separator: "\n"

search:
  name: tot
  thoughts: propose  # or sample
  judge: value  # or vote, or scorer
  order: breadth  # or depth
  width: 8
  beams: 5
  judgements: 3
  max_steps: 3
  max_reply_tokens: 48
  budget: 1500  # generated tokens per problem
