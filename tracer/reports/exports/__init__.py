"""Writes a trace in the formats of other tools, with one module for each."""
