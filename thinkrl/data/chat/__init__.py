"""One chat format: from a row's messages to tokens, and from a completion back to a message."""
