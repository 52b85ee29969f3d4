"""Users' code that watches a run, and may end it."""
