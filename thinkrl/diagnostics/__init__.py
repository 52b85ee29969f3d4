"""Finding what is wrong with a run: before it, while it runs, and in its report."""
