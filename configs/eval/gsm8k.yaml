# GSM8K's test set, zero-shot, for thinkrl eval.
# thinkrl eval --config FILE --model NAME; a local copy of the rows goes in --data FILE.

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct  # a Hub id, a folder or a run folder

data:
  eval: {path: openai/gsm8k, subset: main, split: test}
  prompt_template: |-
    {question}

    Work it out step by step, and put the final answer in \boxed{}.

rewards:
  - {name: math}

rollout:
  temperature: 0.0  # for pass@k, raise both this and samples_per_prompt
  samples_per_prompt: 1
  max_new_tokens: 512
