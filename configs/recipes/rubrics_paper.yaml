# Rubrics as Rewards, with implicit aggregation (arXiv 2507.17746).
# Not reproduced here: no run of this size has been made with ThinkRL. The model, the judge, the
# batch and the learning rate are the paper's; the length and the number of steps are placeholders.
# It sends prompts and completions to OpenRouter, which bills the key in OPENROUTER_API_KEY.
# It is laid out for 8 cards of 80 GB, and a vLLM server on further ones. To simulate that:
#   thinkrl plan --config rubrics_paper.yaml --gpus 8 --gpu-memory 80

model: {name: Qwen/Qwen2.5-7B}
algorithm: {name: grpo, learning_rate: 5.0e-6}
data: {train: rubrics.parquet}  # your own rows, such as `thinkrl rubrics --method none` writes
rewards:
  - name: rubric
    url: https://openrouter.ai/api/v1
    model: openai/gpt-4o-mini
    rubric_column: rubric
    method: implicit
    max_concurrent: 32
rollout: {prompts_per_step: 96, samples_per_prompt: 16, max_new_tokens: 1024, sampler: vllm}
train:
  steps: 300
  activation_checkpointing: true
  distributed: fsdp
  output_dir: runs/rubrics_paper
