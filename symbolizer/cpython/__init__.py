"""CPython structures, read from outside the process."""
