"""Reads and writes the trace file."""
