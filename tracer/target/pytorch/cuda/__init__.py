"""Reads the state of PyTorch's CUDA allocators from outside the process."""
