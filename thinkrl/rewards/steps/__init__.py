"""Scorers of the steps of a solution: a process reward model, a judge, a server or a function."""
