# Rubrics as Rewards on a laptop: a small policy, and a judge on a local server.
# Start the judge first, as docs/judges.md shows:
#   llama-server -m judge.gguf --host 127.0.0.1 --port 8080

model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
algorithm: {name: grpo, learning_rate: 2.0e-5}
data: {train: builtin:arithmetic, eval: null}
rewards:
  - name: rubric
    url: http://127.0.0.1:8080/v1
    model: judge
    rubric: generate
    reference_column: answer
    method: implicit
    timeout: 600
rollout: {prompts_per_step: 2, samples_per_prompt: 4, max_new_tokens: 32}
train: {steps: 10, output_dir: runs/rubrics}
