"""Holds the web page: its data, and the files that draw it."""
