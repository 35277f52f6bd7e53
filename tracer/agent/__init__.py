"""The daemon: discovery, rotation and metrics."""
