"""JSON over HTTP, for vLLM, chat servers and remote scorers."""
