"""Turns the raw stacks that the kernel sends into frames with names and lines."""
