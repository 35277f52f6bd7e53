"""Reads the memory that is no tensor: Python's objects, malloc's blocks and mappings."""
