"""Sums up memory: totals, peaks, usage by key and history."""
