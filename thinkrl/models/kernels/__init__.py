"""Faster or leaner forms of the head, the norms, the MLPs and matmuls."""
