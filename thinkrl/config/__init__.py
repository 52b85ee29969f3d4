"""Reading configs and run folders, and the base of every section. Nothing here imports torch."""
