"""Follows the memory besides tensors and arrays that lasts: from malloc, from mmap, and in Python's pools."""
