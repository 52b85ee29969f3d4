"""A simulated GPU, which finds wrong devices, host syncs and sizes. It says nothing of speed."""
