"""Compile and attach the probes, drain their rings and write the trace."""
