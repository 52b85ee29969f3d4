"""The offline page that shows a run, or several side by side. Nothing here imports torch."""
