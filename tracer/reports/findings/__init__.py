"""Decides what is wrong with a job that is stuck or slow, and puts that in words."""
