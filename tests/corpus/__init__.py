"""The programs on which scripts/accuracy scores the leak verdict."""
