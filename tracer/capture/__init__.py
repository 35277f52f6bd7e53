"""Compiles and attaches the probes, drains their rings and writes the trace."""
