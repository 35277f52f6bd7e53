"""The agent finds processes, rotates their traces and serves metrics."""
