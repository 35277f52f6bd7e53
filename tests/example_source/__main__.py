"""Runs the command with the example in the registry."""

from arena import Arena

from tracer.capture.sources.registry import SOURCES
from tracer.cli.main import main

SOURCES.append(Arena)
main()
