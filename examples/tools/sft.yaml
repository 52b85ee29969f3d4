# The first stage of run.sh.

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

algorithm: {name: sft, learning_rate: 5.0e-5}

data:
  train: runs/tools/traces.jsonl
  eval: null

train: {steps: 10, batch_size: 4, save_every: null, output_dir: runs/tools/sft}
