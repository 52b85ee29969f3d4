"""The parts of LLM judges: prompts, rubrics, the two kinds of judge, and work on data sets."""
