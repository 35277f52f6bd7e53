"""A trace in the formats of other tools, one module for each."""
