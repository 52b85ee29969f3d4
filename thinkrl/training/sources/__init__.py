"""Where the trainer's batches come from: sampled answers, or rows that hold their own."""
