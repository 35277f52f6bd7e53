"""Renders results as text and JSON."""
