"""Finds out what a process holds: libraries, probe sites and struct layouts."""
