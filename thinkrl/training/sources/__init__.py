"""Where the trainer's batches come from: sampled completions, or rows that hold their own."""
