"""Pairs allocations with frees, and keeps the blocks that are live."""
