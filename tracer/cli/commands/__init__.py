"""Each module here defines one command."""
