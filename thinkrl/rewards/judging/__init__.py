"""LLM judges: the `judge` and `rubric` rewards, their prompts, and work on data sets."""
