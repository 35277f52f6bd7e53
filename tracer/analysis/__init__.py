"""Functions from a trace to results."""
