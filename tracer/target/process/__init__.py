"""Reads a live process from outside: its mappings, its memory and its interpreter."""
