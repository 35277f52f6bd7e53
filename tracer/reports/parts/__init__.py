"""The pieces of text and JSON that several reports share."""
