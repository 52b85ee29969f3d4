"""`thinkrl export`: from a run to a model that others can serve."""
