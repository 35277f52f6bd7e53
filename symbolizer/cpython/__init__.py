"""Reads CPython's structures from outside the process."""
