"""The parts of `VLLMClient`, and starting the server that it talks to."""
