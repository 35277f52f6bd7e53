"""Holds capture, the trace store, analysis, reports and the command line. Nothing in here is public API."""
