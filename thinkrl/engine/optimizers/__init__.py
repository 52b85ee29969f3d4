"""The optimisers that the `optimizer` section can choose."""
