"""Finds what keeps growing. Each way of recording has its own judge, and they stand here side by side."""
