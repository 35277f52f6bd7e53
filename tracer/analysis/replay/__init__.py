"""Replays a trace, and hands each analysis its rows with filters, weights and sharing applied."""
