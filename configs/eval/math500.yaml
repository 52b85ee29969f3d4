# MATH-500, zero-shot, for thinkrl eval.
# thinkrl eval --config FILE --model NAME; a local copy of the rows goes in --data FILE.

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct  # a Hub id, a folder or a run folder

data:
  eval: {path: HuggingFaceH4/MATH-500, split: test}
  prompt_template: |-
    {problem}

    Work it out step by step, and put the final answer in \boxed{}.

rewards:
  - {name: math}

rollout:
  temperature: 0.0  # for pass@k, raise both this and samples_per_prompt
  samples_per_prompt: 1
  max_new_tokens: 2048
