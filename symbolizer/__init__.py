"""Turns addresses into frames. It knows nothing of BPF, torch or traces."""
