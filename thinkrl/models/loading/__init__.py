"""From a `model` section to a config, a tokenizer and weights."""
