"""Tells which line, module and category a stack or a block belongs to."""
