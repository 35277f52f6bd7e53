"""Reads several files as one trace."""
