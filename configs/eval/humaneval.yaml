# HumanEval, zero-shot, for thinkrl eval. The programs run in a sandbox.
# thinkrl eval --config FILE --model NAME; a local copy of the rows goes in --data FILE.

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct  # a Hub id, a folder or a run folder

data:
  eval: {path: openai/openai_humaneval, split: test}
  prompt_template: |-
    Complete this Python function. Reply with the whole function in one code block.

    ```python
    {prompt}
    ```

rewards:
  - {name: code}

rollout:
  temperature: 0.0  # for pass@k, raise both this and samples_per_prompt
  samples_per_prompt: 1
  max_new_tokens: 512
