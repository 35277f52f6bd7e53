"""Sums up time: clock samples, ops and the steps of a loop."""
