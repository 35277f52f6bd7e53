"""Addresses to frames. Knows nothing of BPF, torch or traces."""
