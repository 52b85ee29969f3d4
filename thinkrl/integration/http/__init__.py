"""JSON over HTTP, for chat servers and remote scorers."""
