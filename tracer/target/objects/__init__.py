"""Reads the graph of a process's Python objects, read from outside it."""
