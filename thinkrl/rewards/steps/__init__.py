"""Step scorers: their interface, process reward models, and a user's own code."""
