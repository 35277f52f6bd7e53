"""Follows processes, and keeps the probes that are linked into each."""
