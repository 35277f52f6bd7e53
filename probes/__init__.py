"""Holds the BPF programs, and the layouts of what they send."""
