# Sampling on a vLLM server, one step ahead of training.
# Start the server first: thinkrl serve HuggingFaceTB/SmolLM2-135M-Instruct
# To use it with another algorithm, change what it extends.

extends: grpo

rollout:
  sampler: vllm
  vllm: {url: "http://127.0.0.1:8000"}
  max_staleness: 1  # 0 waits for each update before it samples again

train:
  output_dir: runs/vllm
