"""The jobs of the commands that use a model or its answers, and train nothing."""
