"""Holds the pieces of text and JSON that several reports share."""
