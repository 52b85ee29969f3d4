"""The client for OpenAI-compatible chat servers."""
