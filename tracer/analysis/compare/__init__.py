"""Compares two recordings."""
